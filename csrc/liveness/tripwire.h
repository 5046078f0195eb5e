#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "liveness/whereabouts.h"

namespace bucketred {

// Ends the waits of one set of communicators, once they can no longer all succeed. It trips once,
// and stays so. Any thread may use it.
class Tripwire {
 public:
  // While it lives, tripping calls `action`, which must be quick and must not use the tripwire.
  class Hook {
   public:
    Hook(Tripwire& tripwire, std::function<void()> action);
    Hook(const Hook&) = delete;
    ~Hook();

    // If so, `action` is never called.
    bool came_too_late() const { return came_too_late_; }

   private:
    Tripwire& tripwire_;
    std::list<std::function<void()>>::iterator place_;
    bool came_too_late_;
  };

  Tripwire() : Tripwire(std::make_shared<liveness::Whereabouts>()) {}
  explicit Tripwire(std::shared_ptr<liveness::Whereabouts> whereabouts)
      : whereabouts_(std::move(whereabouts)) {}
  virtual ~Tripwire() = default;

  // Those of the group that these communicators serve.
  const std::shared_ptr<liveness::Whereabouts>& whereabouts() const { return whereabouts_; }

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
  const std::shared_ptr<liveness::Whereabouts> whereabouts_;
  std::mutex mutex_;
  std::list<std::function<void()>> actions_;
  std::string reason_;
  std::atomic<bool> is_tripped_ = false, is_interrupted_ = false;
};

}  // namespace bucketred
