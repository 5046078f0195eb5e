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

// Ends the waits of one set of communicators, once they can no longer all succeed. It trips once,
// and stays so. Any thread may use it.
class AbortSignal {
 public:
  // While it lives, tripping calls `action`, which must be quick and must not use the abort signal.
  class Hook {
   public:
    Hook(AbortSignal& abort_signal, std::function<void()> action);
    Hook(const Hook&) = delete;
    ~Hook();

    // If so, `action` is never called.
    bool came_too_late() const { return came_too_late_; }

   private:
    AbortSignal& abort_signal_;
    std::list<std::function<void()>>::iterator place_;
    bool came_too_late_;
  };

  AbortSignal() : AbortSignal(std::make_shared<monitor::RankStatus>()) {}
  explicit AbortSignal(std::shared_ptr<monitor::RankStatus> rank_status)
      : rank_status_(std::move(rank_status)) {}
  virtual ~AbortSignal() = default;

  // Those of the group that these communicators serve.
  const std::shared_ptr<monitor::RankStatus>& rank_status() const { return rank_status_; }

  void trip(const std::string& reason);
  bool is_tripped() const { return is_tripped_; }
  const std::string& reason() const { return reason_; }  // Once it has tripped.

  // Throws a PeerLost if it has tripped.
  void check() const;

  // This rank begins an exchange on the channel, which every rank must enter.
  virtual void begin_exchange() {}

  // The back end has failed. Returns a sentence on who is to blame, or nothing.
  virtual std::string blame() { return is_tripped() ? reason() : ""; }

  // What to add to that, for ranks that may have drifted apart. It begins with a space.
  virtual std::string advice();

  // This rank will finish nothing more.
  virtual void give_up() { trip("This rank has left its group."); }

  // The same, because of Ctrl-C.
  void interrupt();
  bool is_interrupted() const { return is_interrupted_; }
  void check_not_interrupted() const;

 private:
  const std::shared_ptr<monitor::RankStatus> rank_status_;
  std::mutex mutex_;
  std::list<std::function<void()>> actions_;
  std::string reason_;
  std::atomic<bool> is_tripped_ = false, is_interrupted_ = false;
};

}  // namespace bucketred
