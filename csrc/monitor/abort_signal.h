#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "core/error.h"
#include "monitor/rank_status.h"

namespace bucketred {

// Ends the waits of one set of communicators, once they can no longer all succeed. It fires once,
// and cannot be reset. Any thread may use it.
class AbortSignal {
 public:
  // While it lives, an abort calls `action`, which must be quick and must not use the signal.
  class Hook {
   public:
    Hook(AbortSignal& abort_signal, std::function<void()> action) : abort_signal_(abort_signal) {
      const std::lock_guard lock(abort_signal.mutex_);
      entry_ = abort_signal.actions_.insert(abort_signal.actions_.end(), std::move(action));
      came_too_late_ = abort_signal.is_aborted_;
    }

    Hook(const Hook&) = delete;

    ~Hook() {
      const std::lock_guard lock(abort_signal_.mutex_);
      abort_signal_.actions_.erase(entry_);
    }

    // The signal had fired already, so `action` is never called.
    bool came_too_late() const { return came_too_late_; }

   private:
    AbortSignal& abort_signal_;
    std::list<std::function<void()>>::iterator entry_;
    bool came_too_late_;
  };

  AbortSignal() : AbortSignal(std::make_shared<monitor::RankStatus>()) {}
  explicit AbortSignal(std::shared_ptr<monitor::RankStatus> rank_status)
      : rank_status_(std::move(rank_status)) {}
  virtual ~AbortSignal() = default;

  // Of the group that these communicators serve.
  const std::shared_ptr<monitor::RankStatus>& rank_status() const { return rank_status_; }

  void abort(const std::string& reason) {
    const std::lock_guard lock(mutex_);
    if (is_aborted_) return;
    reason_ = reason;
    is_aborted_ = true;
    for (const auto& action : actions_) action();
  }

  bool is_aborted() const { return is_aborted_; }
  const std::string& reason() const { return reason_; }  // Once it has fired.

  // Throws a PeerLost if it has fired.
  void check() const {
    check_not_interrupted();
    if (is_aborted_) throw Error(Error::Kind::peer_lost, reason_);
  }

  // This rank begins a control exchange, which every rank must enter.
  virtual void begin_exchange() {}

  // The back end has failed. Returns a sentence that names the lost rank, or nothing.
  virtual std::string describe_loss() { return is_aborted() ? reason() : ""; }

  // For the end of a PeerLost, since the ranks may have drifted apart. It begins with a space.
  virtual std::string advice() {
    return " Ranks that have drifted a step apart end this way too. A rank that runs no backward "
           "in a step must call model.reduce() or model.abort_step(), and one with fewer batches "
           "needs model.join().";
  }

  // This rank will finish no more collectives, so nobody should wait for it.
  virtual void give_up() { abort("This rank has left its group."); }

  // Gives up because of Ctrl-C.
  void interrupt() {
    is_interrupted_ = true;
    give_up();
  }

  bool is_interrupted() const { return is_interrupted_; }

  void check_not_interrupted() const {
    if (!is_interrupted_) return;
    throw Error(Error::Kind::peer_lost,
                "Ctrl-C has ended this rank's wait for the others, so it has left its group.");
  }

 private:
  const std::shared_ptr<monitor::RankStatus> rank_status_;
  std::mutex mutex_;
  std::list<std::function<void()>> actions_;
  std::string reason_;
  std::atomic<bool> is_aborted_ = false, is_interrupted_ = false;
};

}  // namespace bucketred
