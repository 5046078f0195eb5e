// Launches whose effect comes later: collectives, and copies from or to pinned memory.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

#include "card/clock.h"

namespace simulated_card {

// How far a collective is. The fabric's thread sets it, and any thread may wait for it.
class Progress {
 public:
  enum class State {
    running,
    stranded,  // A peer has died or has aborted, so only an abort or a timeout can end it.
    ended,
  };

  void strand() { set(State::stranded, {}); }
  void end(const std::string& error = {}) { set(State::ended, error); }

  bool has_reached(State state);
  void await(State state);
  std::string error();

 private:
  void set(State state, const std::string& error);

  std::mutex mutex_;
  std::condition_variable changed_;
  State state_ = State::running;
  std::string error_;
};

struct Pending {
  Moment moment;
  std::vector<Span> read;
  std::vector<Span> written;
  std::shared_ptr<Progress> progress;  // A collective has this,
  std::function<void()> land;          // and a copy has this, which is called as late as allowed.
  std::once_flag has_landed = {};
};

void add_pending(std::shared_ptr<Pending> pending);

// These three wait, and throw if a collective has failed.

// Before a kernel runs. It does not wait for a stranded collective, and reads garbage.
void finish_conflicting(Span span, bool writes);
// For the host. Unless it `blocks`, it returns false in place of waiting.
bool finish_until(const Clock& clock, bool blocks);
// Those of one card, and no copies.
void finish_collectives(int card, Progress::State state);

}  // namespace simulated_card
