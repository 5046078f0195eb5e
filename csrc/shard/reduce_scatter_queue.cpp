#include "shard/reduce_scatter_queue.h"

#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include "autograd/marker.h"

namespace bucketred {
namespace {

// For a rank that is in the round, and for one that has yet to come.
constexpr std::chrono::seconds kPatience(3), kPatienceAtFirst(10);

// Less is not worth waiting for.
constexpr int64_t kSmallestBudget = 1 << 20;

// An exchange of its own, because a rank may have given up waiting since it made its requests, and
// launched a collective of the user's.
bool may_launch(ControlChannel& channel, bool is_paused, uint64_t foreign) {
  uint64_t words[] = {!is_paused, foreign, ~foreign};
  channel.all_reduce_or({"the launch of a reduce-scatter"}, words);
  return !words[0] && words[1] == ~words[2];
}

}  // namespace

void ReduceScatterQueue::open() {
  if (std::exchange(is_open_, true)) return;
  for (ParamGroup* param_group : param_groups_) {
    param_group->was_held.clear();
    param_group->was_sent.assign(param_group->shards.size(), false);
    param_group->was_late = param_group->was_sent;
    param_group->buckets = param_group->early_buckets = 0;
    param_group->bytes = param_group->bytes_resent = 0;
    param_group->seconds_held_up = 0;
    for (const auto& shard : param_group->shards) {
      shard->uninstall_grad();
      param_group->was_held.push_back(shard->is_held());
    }
  }
}

void ReduceScatterQueue::announce(ControlChannel& channel) {
  if (is_open_ || param_groups_.empty()) return;
  open();
  post(channel, cut_batch());
}

void ReduceScatterQueue::push(const ParamGroup& param_group, Index index, at::Tensor gradient) {
  size_t number = index;
  for (auto other = param_groups_.begin(); *other != &param_group; ++other)
    number += (*other)->shards.size();
  // Joining makes this stream follow the one on which an earlier arrival of it came.
  const bool is_new = !filling_.gradients.contains(number);
  is_new ? arrivals_.note(gradient.device()) : arrivals_.join(gradient.device());
  filling_.bytes += is_new ? static_cast<int64_t>(gradient.nbytes()) : 0;
  add_gradient(filling_.gradients, number, std::move(gradient));
  cap_ = param_group.cap;
  filling_.is_full = filling_.bytes >= cap_;
}

ReduceScatterQueue::Batch ReduceScatterQueue::cut_batch() {
  Batch batch = std::exchange(filling_, {});
  for (const ParamGroup* param_group : param_groups_) {
    for (const c10::Device device : param_group->devices) {
      arrivals_.join(device);
      batch.streams.push_back(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    }
  }
  return batch;
}

void ReduceScatterQueue::flush(ControlChannel& channel, const Traffic& traffic) {
  Batch batch = cut_batch();
  batch.traffic = traffic;
  if (traffic.pace == Pace::lock_step) {
    // Allowances are powers of two, so all ranks pause where the widest does.
    const std::lock_guard lock(mutex_);
    if (posted_ % allowance_.factor() == 0) paused_for_ = posted_;
  }
  post(channel, std::move(batch));
  const auto began = std::chrono::steady_clock::now();
  wait_for_room(traffic);
  const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - began;
  for (ParamGroup* param_group : param_groups_) {
    param_group->seconds_held_up += waited.count();
    param_group->was_held_for_other_group |= traffic.is_held_for_other_group;
  }
}

void ReduceScatterQueue::post(ControlChannel& channel, Batch batch) {
  if (!worker_) worker_ = std::make_unique<Worker>();
  {
    const std::lock_guard lock(mutex_);
    ++posted_;
    unserved_bytes_ += batch.bytes;
  }
  worker_->post(autograd::with_profiler([this, &channel, batch = std::move(batch)]() mutable {
    std::exception_ptr error = fatal_;
    try {
      const c10::NoGradGuard no_grad;
      if (!error) serve(channel, batch);
    } catch (...) {
      error = std::current_exception();
    }
    const std::lock_guard lock(mutex_);
    fatal_ = error;
    ++done_;
    is_moving_ = false;
    unserved_bytes_ -= batch.bytes;
    changed_.notify_all();
  }));
}

void ReduceScatterQueue::wait_for_room(const Traffic& traffic) {
  std::unique_lock lock(mutex_);
  const auto has_room = [&] {
    if (paused_for_) return done_ == posted_;
    const int64_t budget = std::max(cap_, kSmallestBudget);
    return traffic.pace != Pace::free || unserved_bytes_ / 2 / allowance_.factor() < budget;
  };
  // The first batch is served once all ranks are in the round.
  const auto have_come = [&] { return done_ > 0 || has_room(); };
  if (!traffic.may_block) changed_.wait(lock, have_come);
  if (allowance_.factor() == 1) changed_.wait_for(lock, kPatienceAtFirst - kPatience, have_come);
  while (!has_room()) {
    const size_t before = done_;
    if (changed_.wait_for(lock, kPatience, [&] { return done_ > before; })) continue;
    if (is_moving_) continue;
    paused_for_.reset();
    allowance_.widen();
    for (ParamGroup* param_group : param_groups_) param_group->has_stalled = true;
  }
  paused_for_.reset();
  if (fatal_) std::rethrow_exception(fatal_);
}

size_t ReduceScatterQueue::count_parameters() const {
  size_t parameters = 0;
  for (const ParamGroup* param_group : param_groups_) parameters += param_group->shards.size();
  return parameters;
}

// With `is_overdue`, the gradients held from earlier batches go now, even if some ranks lack them.
void ReduceScatterQueue::offer(Gradients fresh, bool is_overdue, Requests& requests) {
  if (is_void_) {
    backlog_.void_round();
    held_.clear();
    fresh.clear();
  }
  for (const auto& [number, gradient] : held_) requests.offer(number, is_overdue);
  for (auto& [number, gradient] : fresh) {
    requests.offer(number, false);
    backlog_.attempt([&] { add_gradient(held_, number, std::move(gradient)); });
  }
}

void ReduceScatterQueue::follow_served() {
  for (const ParamGroup* param_group : param_groups_) {
    for (const c10::Device device : param_group->devices) served_.join(device);
  }
}

Requests ReduceScatterQueue::make_requests(bool in_backward) {
  Requests requests(count_parameters(), in_backward, /*is_careful=*/false);
  if (!is_open_ || (in_backward && !may_overlap())) return requests;
  const bool cuts = is_full() || !in_backward;
  Gradients fresh = cuts ? cut_batch().gradients : Gradients();
  if (cuts) follow_served();
  offer(std::move(fresh), cuts && in_backward, requests);
  return requests;
}

void ReduceScatterQueue::launch_agreed(const Requests& requests) {
  const std::vector<size_t> due = requests.due();
  if (due.empty()) return;
  follow_served();
  backlog_.add(param_groups_, due, held_);
  backlog_.launch(requests.any_in_backward());
}

// Returns what the ranks have told each other.
Requests ReduceScatterQueue::serve(ControlChannel& channel, Batch& batch) {
  // The batch's streams become current, and follow those on which earlier batches were served.
  std::deque<c10::StreamGuard> guards;
  const auto restored_in_reverse = c10::make_scope_exit([&] {
    while (!guards.empty()) guards.pop_back();
  });
  for (const c10::Stream& stream : batch.streams) {
    guards.emplace_back(stream);
    served_.join(stream.device());
  }
  Requests requests(count_parameters(), batch.in_backward, batch.traffic.pace != Pace::free);
  offer(std::exchange(batch.gradients, {}), batch.in_backward, requests);
  if (batch.pauses) requests.pause();
  requests.exchange(channel);

  // From here on the other ranks' queues need nothing of their ranks' backward.
  std::unique_lock lock(mutex_);
  is_moving_ = true;
  const bool is_paused = !batch.in_backward || paused_for_ == done_;
  lock.unlock();
  if (!requests.any_careful() || may_launch(channel, is_paused, batch.traffic.foreign)) {
    backlog_.add(param_groups_, requests.due(), held_);
    backlog_.launch(batch.in_backward);
  }
  if (!requests.any_in_backward()) backlog_.finish();
  return requests;
}

void ReduceScatterQueue::pause(ControlChannel& channel) {
  Batch batch = cut_batch();
  batch.pauses = true;
  if (worker_) worker_->wait_until_idle();
  if (fatal_) std::rethrow_exception(fatal_);
  while (serve(channel, batch).any_running()) {
  }
  // Ranks have posted different numbers of batches, and lock step counts on equal ones.
  const std::lock_guard lock(mutex_);
  posted_ = done_ = 1;
  is_moving_ = false;
}

std::exception_ptr ReduceScatterQueue::finish(ControlChannel& channel, uint64_t foreign) {
  if (param_groups_.empty()) return nullptr;
  Batch last = cut_batch();
  last.in_backward = false;
  last.traffic.foreign = foreign;
  if (worker_) worker_->wait_until_idle();
  if (fatal_) std::rethrow_exception(fatal_);
  while (serve(channel, last).any_in_backward()) {
  }
  return backlog_.take_error();
}

void ReduceScatterQueue::void_round() {
  open();
  is_void_ = true;
  filling_ = {};
}

void ReduceScatterQueue::reset() {
  is_open_ = is_void_ = is_moving_ = false;
  filling_ = {};
  held_.clear();
  backlog_ = {};
  arrivals_.clear();
  served_.clear();
  posted_ = done_ = 0;
}

void ReduceScatterQueue::close() {
  reset();
  allowance_.end_round();
  for (const ParamGroup* param_group : param_groups_) {
    for (const auto& shard : param_group->shards) shard->install_grad(param_group->make_grad);
  }
}

void ReduceScatterQueue::break_off() {
  worker_.reset();
  reset();
}

}  // namespace bucketred
