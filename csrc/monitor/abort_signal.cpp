#include "monitor/abort_signal.h"

#include "core/error.h"

namespace bucketred {

AbortSignal::Hook::Hook(AbortSignal& abort_signal, std::function<void()> action)
    : abort_signal_(abort_signal) {
  const std::lock_guard lock(abort_signal.mutex_);
  entry_ = abort_signal.actions_.insert(abort_signal.actions_.end(), std::move(action));
  came_too_late_ = abort_signal.is_aborted_;
}

AbortSignal::Hook::~Hook() {
  const std::lock_guard lock(abort_signal_.mutex_);
  abort_signal_.actions_.erase(entry_);
}

void AbortSignal::abort(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (is_aborted_) return;
  reason_ = reason;
  is_aborted_ = true;
  for (const auto& action : actions_) action();
}

std::string AbortSignal::advice() {
  return " Ranks that have drifted a step apart end this way too. A rank that runs no backward in "
         "a step must call model.reduce() or model.abort_step(), and one with fewer batches needs "
         "model.join().";
}

void AbortSignal::interrupt() {
  is_interrupted_ = true;
  give_up();
}

void AbortSignal::check_not_interrupted() const {
  if (!is_interrupted_) return;
  throw Error(Error::Kind::peer_lost,
              "Ctrl-C has ended this rank's wait for the others, so it has left its group.");
}

void AbortSignal::check() const {
  check_not_interrupted();
  if (is_aborted_) throw Error(Error::Kind::peer_lost, reason_);
}

}  // namespace bucketred
