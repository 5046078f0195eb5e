#include "card/pending.h"

#include <c10/util/Exception.h>

#include "card/process.h"

namespace simulated_card {
namespace {

using PendingList = std::vector<std::shared_ptr<Pending>>;

template <typename Test>
bool finish_if(const Test& is_chosen, Progress::State state, bool blocks = true) {
  PendingList chosen;
  {
    const auto lock = lock_cards();
    for (const auto& each : immortal<PendingList>()) {
      if (is_chosen(*each)) chosen.push_back(each);
    }
  }
  std::string error;
  for (const auto& each : chosen) {
    if (Progress* progress = each->progress.get()) {
      if (!blocks && error.empty() && !progress->has_reached(state)) return false;
      if (!error.empty() && !progress->has_reached(state)) break;
      progress->await(state);
      if (!progress->has_reached(Progress::State::ended)) continue;
      if (error.empty()) error = progress->error();
    } else {
      std::call_once(each->has_landed, each->land);
    }
    const auto lock = lock_cards();
    std::erase(immortal<PendingList>(), each);
  }
  TORCH_CHECK_WITH(DistBackendError, error.empty(), error);
  return true;
}

}  // namespace

void Progress::set(State state, const std::string& error) {
  const std::lock_guard lock(mutex_);
  state_ = state;
  error_ = error;
  changed_.notify_all();
}

bool Progress::has_reached(State state) {
  const std::lock_guard lock(mutex_);
  return state_ >= state;
}

void Progress::await(State state) {
  if (has_reached(state)) return;
  without_gil([&] {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return state_ >= state; });
  });
}

std::string Progress::error() {
  const std::lock_guard lock(mutex_);
  return error_;
}

void add_pending(std::shared_ptr<Pending> pending) {
  const auto lock = lock_cards();
  std::erase_if(immortal<PendingList>(), [](const auto& each) {
    Progress* const progress = each->progress.get();
    return progress && progress->has_reached(Progress::State::ended) && progress->error().empty();
  });
  immortal<PendingList>().push_back(std::move(pending));
}

void finish_conflicting(Span span, bool writes) {
  const auto overlaps = [&](Span other) { return span.overlaps(other); };
  const auto conflicts = [&](const Pending& pending) {
    return std::ranges::any_of(pending.written, overlaps) ||
           (writes && std::ranges::any_of(pending.read, overlaps));
  };
  finish_if(conflicts, Progress::State::stranded);
}

bool finish_until(const Clock& clock, bool blocks) {
  const auto is_due = [&](const Pending& pending) { return clock.has_seen(pending.moment); };
  return finish_if(is_due, Progress::State::ended, blocks);
}

void finish_collectives(int card, Progress::State state) {
  finish_if([&](const Pending& each) { return each.progress && each.moment.stream.card == card; },
            state);
}

}  // namespace simulated_card
