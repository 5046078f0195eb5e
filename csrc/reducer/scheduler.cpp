#include "reducer/scheduler.h"

#include <c10/core/GradMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <future>

#include "reducer/group_state.h"

namespace bucketred {

void Scheduler::enter(Reducer& reducer) {
  reducer.begin_round();
  if (reducer.is_ordered() && !saw_foreign_ordered_ && !ordered_at_start_) {
    ordered_at_start_ = group_.process.count_foreign_ordered();
  }
}

bool Scheduler::may_backward_communicate() const {
  return saw_foreign_ordered_ ||
         group_.any_reducer([](const Reducer& reducer) { return reducer.communicates(); });
}

bool Scheduler::may_overlap(const Reducer& reducer) const {
  if (!reducer.options().overlap) return false;
  if (!reducer.is_ordered()) return true;
  // A rank that has joined runs the user's collectives at other points than these do.
  if (group_.join_status.buffer_source) return false;
  // A forecast from a checkpoint is ready before any backward has shown its collectives.
  return reducer.has_run_backward && !may_backward_communicate();
}

// Whether some rank may have ordered collectives under way in this backward that others have not
// launched yet. The same on all ranks.
bool Scheduler::has_ordered_overlap() const {
  return group_.any_reducer(
      [&](const Reducer& reducer) { return reducer.is_ordered() && may_overlap(reducer); });
}

void Scheduler::launch_ready() { launch_early(Engine::Launch::packed); }

void Scheduler::launch_early(Engine::Launch which) {
  group_.launch_as_predicted([&](Reducer& reducer, size_t position) {
    if (!may_overlap(reducer) || (reducer.is_ordered() && has_other_group_)) return false;
    if (position == group_.notices.count() && group_.needs_notices()) {
      group_.notices.post(group_.channel(), group_.empty_ledger());
    }
    return reducer.engine().launch(which);
  });
}

void Scheduler::before_foreign(const foreign::Collective& collective, bool is_in_round) {
  if (!is_in_round) return;
  if (collective.is_ordered) return stop_overlap();
  // A collective on the host may wait for a rank that is in a device-wide sync, and so for buckets
  // that this rank holds back. The order is of no concern there, so this waits for nobody.
  if (!has_ordered_overlap()) return;
  wants_to_stop_ = true;
  const c10::NoGradGuard no_grad;
  launch_early(Engine::Launch::all);
}

void Scheduler::meet_other_group(bool may_have_launched) {
  if (may_have_launched && !has_other_group_) stop_overlap();
  has_other_group_ = true;
}

void Scheduler::stop_overlap() {
  const bool has_overlapped = has_ordered_overlap();
  note_foreign_ordered();
  if (!has_overlapped) return;
  try {
    on_another_thread([&] {
      Notices& notices = group_.notices;
      for (bool has_met_notice = true; has_met_notice;) {
        for (WrapperId id : std::span(group_.launch_order.predicted()).first(notices.count())) {
          Reducer& reducer = *group_.reducers.at(id);
          reducer.part.in_round = true;
          reducer.begin_round();
          reducer.engine().launch(Engine::Launch::all);
        }
        Ledger waiting = group_.empty_ledger();
        waiting.set(Ledger::Flag::in_backward);
        has_met_notice = notices.exchange(group_.channel(), waiting);
      }
    });
  } catch (const Error& error) {
    // A group that survives a loss deals with it when backward is over.
    if (!group_.membership->survives_loss() || error.kind() != Error::Kind::peer_lost) throw;
  }
}

// The caller may be inside `batch_isend_irecv`, or another of NCCL's groups. That would hold back
// all that its thread launches until the group ends, with torch's events recorded too early.
void Scheduler::on_another_thread(c10::function_ref<void()> action) {
  std::vector<c10::Stream> streams;
  for (const auto& [id, reducer] : group_.reducers) {
    for (const c10::Device device : reducer->devices()) {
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

// Earlier backwards count because a replacement has yet to learn of them.
bool Scheduler::has_seen_foreign_ordered() const {
  return saw_foreign_ordered_ || wants_to_stop_ ||
         (ordered_at_start_ && *ordered_at_start_ != group_.process.count_foreign_ordered());
}

void Scheduler::become_idle() {
  ordered_at_start_.reset();
  has_other_group_ = false;
}

}  // namespace bucketred
