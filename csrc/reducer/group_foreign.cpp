// How a group keeps its launches in one order with those of the user, and of other groups.
#include <c10/core/GradMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <future>

#include "reducer/group.h"
#include "reducer/neighbours.h"

namespace bucketred {

// Only the thread that runs a group's forward or backward concerns it. Any other must not even wait
// for its lock: it may be running the callback of a future that the lock's holder waits for.
void Group::before_foreign(const foreign::Collective& called) {
  std::vector<std::shared_ptr<Group>> groups = neighbours::all();
  for (const auto& group : groups) group->await_failed_round();
  std::erase_if(groups, [](const auto& group) {
    return !group->may_be_in_this_round() && !group->turns_.is_this_threads_pass();
  });
  if (groups.empty()) return;
  Process& process = *groups.front()->process_;
  foreign::Collective collective = called;
  if (called.pairwise_on) {
    // A batch leaves as one, and ranks have different numbers of operations in it.
    const Process::InBatch place = process.place_in_batch(*called.pairwise_on);
    if (place == Process::InBatch::later) return;
    if (place == Process::InBatch::first) collective.rendezvous = Rendezvous::of_batch();
  }
  process.without_gil([&] {
    for (const auto& group : groups) group->as_hook([&] { group->make_way(collective); });
  });
}

// On a card, the device's thread finishes the round of a backward that has raised, while the user's
// handler runs already. A collective there must follow that round's, as it does on the other ranks.
void Group::await_failed_round() {
  if (users_thread_ != std::this_thread::get_id() || autograd::Task::current()) return;
  std::unique_lock guard(shown_watch_mutex_);
  const std::shared_ptr<autograd::BackwardEndHook> watch = shown_watch_;
  guard.unlock();
  if (!watch) return;
  process_->without_gil([&] {
    if (watch->is_running()) return;
    Lock lock(mutex_);
    if (has_round_) await_abort(lock);  // If not, it is over, or this thread is in it.
  });
}

void Group::make_way(const foreign::Collective& collective) {
  if (state_ == State::busy || state_ == State::broken) return;
  if (turns_.is_in_use()) {
    if (!is_in_this_round() && !turns_.is_this_threads_pass()) return;
    // Sends on the host need not pair up one by one, and no call tells when the last has come.
    if (collective.pairwise_on && !collective.is_ordered) return;
    return on_another_thread([&] { turns_.stand_before(collective.rendezvous); });
  }
  if (!is_in_this_round()) return;
  if (collective.is_ordered) return end_overlap();
  // The courier's thread goes on launching while this one waits on the host.
  if (!courier_.has_param_groups()) launch_all_early();
}

// Ahead of a collective on the host, which may wait for a rank that is in a device-wide sync. The
// order is of no concern there, so this waits for nobody.
void Group::launch_all_early() {
  if (!overlap_.is_possible(attendance_)) return;
  overlap_.note_crowding_from_next_round();
  const c10::NoGradGuard no_grad;
  launch_as_predicted(wrappers_, schedule_, [&](Reducer& reducer, size_t place) {
    if (!may_launch_early(reducer, place)) return false;
    reducer.policy().launch_all();
    return true;
  });
}

// All groups, so that ranks stand in them in one order, whichever their backward has reached first.
void Group::meet_neighbours() {
  std::vector<std::shared_ptr<Group>> groups = neighbours::all();
  std::erase_if(groups, [](const auto& group) { return !group->may_be_in_this_round(); });
  if (groups.size() < 2) return;
  for (const auto& group : groups) {
    group->as_hook([&] {
      if (!group->is_in_this_round() || group->overlap_.has_neighbour()) return;
      if (!group->turns_.is_in_use()) group->end_overlap();
      group->overlap_.note_neighbour();
    });
  }
}

// The lock of another thread's group may be held for as long as its ledger takes.
bool Group::may_be_in_this_round() const {
  const std::optional<autograd::Task> task = has_round_ ? autograd::Task::current() : std::nullopt;
  return task && (round_task_ == task->id() || round_thread_ == std::this_thread::get_id());
}

bool Group::is_in_this_round() const {
  const std::optional<autograd::Task> task = autograd::Task::current();
  if (!task || !has_round_ || state_ != State::in_backward) return false;
  return !task->is_outermost() || !watch_->belongs_to_another(*task);
}

// For good. The ranks first launch all that any of them has begun to.
void Group::end_overlap() {
  const bool has_overlapped = overlap_.is_possible(attendance_);
  overlap_.note_crowding();
  if (!has_overlapped) return;
  try {
    on_another_thread([&] {
      if (courier_.has_param_groups()) return courier_.stand(channel());
      for (bool has_met_notice = true; has_met_notice;) {
        for (WrapperId id : std::span(schedule_.predicted()).first(notices_.count())) {
          Wrapper& wrapper = wrappers_.at(id);
          wrapper.in_round = true;
          wrapper.reducer->begin_round();
          wrapper.reducer->policy().launch_all();
        }
        Ledger standing = blank_ledger(wrappers_);
        standing.set(Ledger::Flag::in_backward);
        has_met_notice = notices_.exchange(channel(), standing);
      }
    });
  } catch (const Error& error) {
    // A transaction finds the loss when backward is over.
    if (!transactions_ || error.kind() != Error::Kind::peer_lost) throw;
  }
}

// The caller may be inside `batch_isend_irecv`, or another of NCCL's groups. That would hold back
// all that its thread launches until the group ends, with torch's events recorded too early.
void Group::on_another_thread(c10::function_ref<void()> action) {
  std::vector<c10::Stream> streams;
  for (const auto& [id, wrapper] : wrappers_) {
    for (const c10::Device device : wrapper.reducer->devices()) {
      streams.push_back(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    }
  }
  std::async(std::launch::async, [&] {
    for (const c10::Stream stream : streams) {
      const c10::impl::VirtualGuardImpl guard(stream.device_type());
      guard.setDevice(stream.device());
      guard.exchangeStream(stream);
    }
    const c10::NoGradGuard no_grad;
    action();
  }).get();
}

}  // namespace bucketred
