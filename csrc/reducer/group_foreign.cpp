// How a group keeps its launches in one order with those of the user, and of other groups. Each
// group has communicators of its own, so two in one backward must not both launch while it runs.
#include <pthread.h>

#include "reducer/group.h"

namespace bucketred {
namespace {

// The wrappers of this process. Any thread may use it, and it takes no group's lock.
struct Registry {
  struct Wrapper {
    std::weak_ptr<Group> group;
    std::weak_ptr<autograd::OutputHooks> output_hooks;
  };

  // A forked child starts with none: the groups that it has inherited are the parent's.
  static Registry& instance() {
    static Registry* current = [] {
      pthread_atfork(nullptr, nullptr, [] { current = new Registry; });
      return new Registry;
    }();
    return *current;
  }

  // In the order in which their rounds end.
  std::vector<std::shared_ptr<Group>> groups() {
    std::vector<std::shared_ptr<Group>> groups;
    const std::lock_guard lock(mutex);
    for (auto at = wrappers.begin(); at != wrappers.end(); at = wrappers.upper_bound(at->first)) {
      if (auto group = at->second.group.lock()) groups.push_back(std::move(group));
    }
    return groups;
  }

  std::mutex mutex;
  std::multimap<uint64_t, Wrapper> wrappers;  // By their group's number.
};

}  // namespace

void Group::publish(const std::shared_ptr<autograd::OutputHooks>& output_hooks) {
  Registry& registry = Registry::instance();
  const std::lock_guard guard(registry.mutex);
  std::erase_if(registry.wrappers,
                [](const auto& pair) { return pair.second.output_hooks.expired(); });
  registry.wrappers.emplace(number_, Registry::Wrapper{weak_from_this(), output_hooks});
}

// Whether the task will pass through a forward of another group.
bool Group::are_others_in_graph(const autograd::Task& task) const {
  Registry& registry = Registry::instance();
  const std::lock_guard guard(registry.mutex);
  return std::ranges::any_of(registry.wrappers, [&](const auto& pair) {
    const auto output_hooks = pair.first == number_ ? nullptr : pair.second.output_hooks.lock();
    return output_hooks && output_hooks->find(task);
  });
}

// It visits all groups, so that every rank stops their overlap in one order, whichever its backward
// has reached first.
void Group::meet_other_groups() {
  std::vector<std::shared_ptr<Group>> groups = Registry::instance().groups();
  std::erase_if(groups, [](const auto& group) { return !group->may_be_in_this_round(); });
  if (groups.size() < 2) return;
  for (const auto& group : groups) {
    group->as_hook([&] {
      if (!group->is_in_this_round()) return;
      group->state_.scheduler().meet_other_group(/*may_have_launched=*/true);
    });
  }
}

// Only the thread that runs a group's forward or backward concerns it. Any other must not even wait
// for its lock: it may be running the callback of a future that the lock's holder waits for.
void Group::before_foreign(const foreign::Collective& called) {
  std::vector<std::shared_ptr<Group>> groups = Registry::instance().groups();
  for (const auto& group : groups) group->await_failed_round();
  std::erase_if(groups, [](const auto& group) {
    return !group->may_be_in_this_round() && !group->state_.scheduler().launches_on_this_thread();
  });
  if (groups.empty()) return;
  ProcessCallbacks& process = groups.front()->state_.process;
  foreign::Collective collective = called;
  if (called.pairwise_on) {
    // A batch leaves as one, and ranks have different numbers of operations in it.
    const ProcessCallbacks::InBatch place = process.place_in_batch(*called.pairwise_on);
    if (place == ProcessCallbacks::InBatch::later) return;
    if (place == ProcessCallbacks::InBatch::first) collective.rendezvous = Rendezvous::of_batch();
  }
  process.without_gil([&] {
    for (const auto& group : groups) {
      group->as_hook([&] {
        if (group->state_.phase == Phase::busy || group->state_.phase == Phase::broken) return;
        group->state_.scheduler().before_foreign(collective, group->is_in_this_round());
      });
    }
  });
}

// On a GPU, the device's thread finishes the round of a backward that has raised, while the user's
// handler runs already. A collective there must follow that round's, as it does on the other ranks.
void Group::await_failed_round() {
  if (users_thread_ != std::this_thread::get_id() || autograd::Task::current()) return;
  std::unique_lock guard(shared_mutex_);
  const std::shared_ptr<autograd::BackwardEndHook> backward = shared_backward_;
  guard.unlock();
  if (!backward) return;
  state_.process.without_gil([&] {
    if (backward->is_running()) return;
    // Without a round by the time that the lock is free, it is over, or this thread is in it.
    if (const Locked locked = lock(); !has_round_) return;
    await_abort();
  });
}

// It takes no lock: that of another thread's group may be held for as long as its ledger takes.
bool Group::may_be_in_this_round() const {
  const std::optional<autograd::Task> task = has_round_ ? autograd::Task::current() : std::nullopt;
  return task && (round_task_ == task->id() || round_thread_ == std::this_thread::get_id());
}

bool Group::is_in_this_round() const {
  const std::optional<autograd::Task> task = autograd::Task::current();
  if (!task || !has_round_ || state_.phase != Phase::in_backward) return false;
  return !task->is_outermost() || !backward_->belongs_to_another(*task);
}

}  // namespace bucketred
