#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "monitor/rank_status.h"

namespace bucketred {

// Ends the waits of one set of communicators, once they can no longer all succeed. It fires once,
// and cannot be reset. Any thread may use it.
class AbortSignal {
 public:
  // While it lives, an abort calls `action`, which must be quick and must not use the signal.
  class Hook {
   public:
    Hook(AbortSignal& abort_signal, std::function<void()> action);
    Hook(const Hook&) = delete;
    ~Hook();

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

  void abort(const std::string& reason);
  bool is_aborted() const { return is_aborted_; }
  const std::string& reason() const { return reason_; }  // Once it has fired.

  // Throws a PeerLost if it has fired.
  void check() const;

  // This rank begins a control exchange, which every rank must enter.
  virtual void begin_exchange() {}

  // The back end has failed. Returns a sentence that names the lost rank, or nothing.
  virtual std::string describe_loss() { return is_aborted() ? reason() : ""; }

  // For the end of a PeerLost, since the ranks may have drifted apart. It begins with a space.
  virtual std::string advice();

  // This rank will finish no more collectives, so nobody should wait for it.
  virtual void give_up() { abort("This rank has left its group."); }

  // Gives up because of Ctrl-C.
  void interrupt();
  bool is_interrupted() const { return is_interrupted_; }
  void check_not_interrupted() const;

 private:
  const std::shared_ptr<monitor::RankStatus> rank_status_;
  std::mutex mutex_;
  std::list<std::function<void()>> actions_;
  std::string reason_;
  std::atomic<bool> is_aborted_ = false, is_interrupted_ = false;
};

}  // namespace bucketred
