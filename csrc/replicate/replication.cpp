#include "replicate/replication.h"

#include <unordered_set>

#include "replicate/settle.h"

namespace bucketred {

using Mark = Section::Mark;

// Raise it when a planner or a forecast passes other fields. Older tapes are then left unused.
constexpr int64_t kTapeFormat = 1;

void ReplicateEngine::plan_afresh() {
  std::vector<Agreed> parameters = inventory_.roster().parameters;
  for (Agreed& parameter : parameters) parameter.aside |= inventory_.route().hooked;
  planner_.emplace(std::move(parameters), context_.options.caps);
  forecast_.emplace(planner_->plan());
  adopt_plan();
}

void ReplicateEngine::adopt_plan() {
  has_tried_plan_ = false;
  buckets_.clear();
  for (const BucketPlan& plan : planner_->plan().buckets) {
    buckets_.emplace_back(plan, static_cast<int>(buckets_.size()), context_);
  }
  ++plans_;
}

void ReplicateEngine::describe(Stats& stats) const {
  stats.plans = plans_;
  stats.buckets = std::ssize(buckets_) + hook_buckets_.count();
  stats.bucket_bytes = hook_buckets_.bytes();
  for (const Bucket& bucket : buckets_) stats.bucket_bytes += bucket.bytes();
}

void ReplicateEngine::close() {
  for (Bucket& bucket : buckets_) bucket.release();
  hook_buckets_.discard();
}

std::vector<int64_t> ReplicateEngine::habits() {
  Tape tape;
  tape.expect(kTapeFormat);
  planner_->pass_through(tape);
  forecast_->pass_through(tape);
  return tape.numbers();
}

void ReplicateEngine::resume(std::vector<int64_t> habits) {
  Tape tape(std::move(habits));
  tape.expect(kTapeFormat);
  Planner planner = *planner_;
  planner.pass_through(tape);
  const uint64_t digest = tape.digest();  // Each rank has its own tape, and all need one plan.
  Forecast forecast(planner.plan());
  forecast.pass_through(tape);
  uint64_t words[] = {tape.is_spoiled(), digest, ~digest};
  context_.transport.channel().all_reduce_or({"the loading of a checkpoint's plan"}, words);
  if (words[0] || words[1] != ~words[2]) return;
  const bool is_new = planner.plan() != planner_->plan();
  planner_ = std::move(planner);
  forecast_ = std::move(forecast);
  if (!is_new) return;
  adopt_plan();
  replans_.add({{PlanCause::Kind::checkpoint}});
}

void ReplicateEngine::arrive_locally(Slot& slot) {
  const Plan& plan = planner_->plan();
  if (slot.index && plan.bucket_of[*slot.index] != Plan::kOutside) {
    buckets_[plan.bucket_of[*slot.index]].shelter(plan.member_of[*slot.index]);
  }
}

void ReplicateEngine::arrive(Slot& slot, bool nested) {
  if (slot.index) counts_.repeated_arrivals += forecast_->arrive(*slot.index, nested);
}

void ReplicateEngine::survey(const autograd::Task& outermost) {
  forecast_->survey([&](Index index) {
    prefetch_beyond(inventory_.parameters(), index);
    const Slot* slot = inventory_.parameter(index);
    if (!slot || !slot->tensor.requires_grad()) return Forecast::Prospect::none;
    return outermost.will_accumulate(slot->tensor) ? Forecast::Prospect::direct
                                                   : Forecast::Prospect::unlisted;
  });
}

bool ReplicateEngine::pack_ready(const Slot& arrived) {
  const c10::Device device = arrived.tensor.device();
  if (arrived.index && forecast_->is_final(*arrived.index)) {
    const Plan& plan = planner_->plan();
    Bucket& bucket = buckets_[plan.bucket_of[*arrived.index]];
    bucket.expect_next(plan.member_of[*arrived.index]);
    if (bucket.is_open() && bucket.device() == device) bucket.offer(plan.member_of[*arrived.index]);
  }
  return 0 < std::erase_if(forecast_->ready(), [&](int32_t number) {
           if (buckets_[number].device() != device) return false;
           if (buckets_[number].is_open()) buckets_[number].pack();
           return true;
         });
}

void ReplicateEngine::launch_next() {
  Bucket& bucket = buckets_[launched_];
  if (bucket.is_open()) bucket.pack();
  bucket.launch();
  ++launched_;
  counts_.bytes_sent += bucket.bytes();
  counts_.early_launches += !has_backward_ended_;
}

bool ReplicateEngine::launch_packed() {
  while (launched_ < buckets_.size() && !buckets_[launched_].is_open()) launch_next();
  return launched_ == buckets_.size();
}

void ReplicateEngine::launch_all() {
  while (launched_ < buckets_.size()) launch_next();
}

void ReplicateEngine::launch_all_frugally() {
  while (launched_ < buckets_.size()) {
    Bucket& bucket = buckets_[launched_];
    const bool had_memory = bucket.has_memory();
    launch_next();
    if (had_memory) continue;
    bucket.wait();
    bucket.release();
  }
}

void ReplicateEngine::report(Section section) {
  for (Bucket& bucket : buckets_) {
    if (bucket.is_open()) bucket.pack();
  }
  check_gradients();
  mark_gradients(section);
  section.set(Section::Flag::allocates,
              section.any(Mark::dense) || section.any(Mark::sparse) || inventory_.route().hooked ||
                  std::ranges::any_of(buckets_, &Bucket::allocates_to_hand_back));
  section.set(Section::Flag::disordered, buckets_.size() > 1 && forecast_->disordered());
}

// Autograd may leave two parameters with one gradient's memory, as for `a[None] + b[None]`. Their
// means may differ, so the second gets a copy.
void ReplicateEngine::check_gradients() {
  std::unordered_set<const void*> addresses;
  for (const auto& slot : inventory_.slots()) {
    if (!slot->is_parameter()) continue;
    for (at::Tensor* gradient : {&slot->taken, &slot->grad()}) {
      if (!gradient->defined() || (slot->is_lent && gradient == &slot->taken)) continue;
      check_shape(*slot, *gradient);
      if (!kernels::is_plain(*gradient) || BucketView::is_one(gradient->storage())) continue;
      if (gradient->numel() > 0 && !addresses.insert(gradient->const_data_ptr()).second) {
        context_.streams.join(gradient->device());
        *gradient = gradient->clone();
      }
    }
  }
}

void ReplicateEngine::mark_gradients(Section section) const {
  for (Index index = 0; index < size(); ++index) {
    const Slot* slot = inventory_.parameter(index);
    if (!slot) continue;
    if (slot->taken.defined() || slot->holds_mean) section.set(Mark::packed, index);
    if (const at::Tensor& leftover = slot->leftover(); leftover.defined()) {
      section.set(leftover.layout() == at::kStrided ? Mark::dense : Mark::sparse, index);
    }
  }
}

Engine::Delivery ReplicateEngine::delivery(const Slot& slot) const {
  if (!slot.leftover().defined()) return slot.taken.defined() ? Delivery::on_time : Delivery::none;
  const bool is_planned = planner_->plan().bucket_of[*slot.index] != Plan::kOutside;
  return is_planned ? Delivery::late : Delivery::on_time;
}

void ReplicateEngine::review(const Section& section) {
  for (Index index = 0; index < size(); ++index) {
    const Slot* slot = inventory_.parameter(index);
    if (!slot) continue;
    const Delivery delivered = delivery(*slot);
    counts_.late_gradients += delivered == Delivery::late;
    if (delivered != Delivery::none) continue;
    if (section.is_used(index)) {
      ++counts_.missing_gradients;
    } else {
      counts_.unused_gradients += slot->tensor.requires_grad();
    }
  }
}

void ReplicateEngine::hand_back(const Section& section) {
  has_tried_plan_ = true;
  for (Bucket& bucket : buckets_) {
    bucket.wait();
    context_.streams.join(bucket.device());
    context_.memory.attempt([&] { bucket.hand_back(section); });
  }
}

void ReplicateEngine::settle(const Section& section) {
  reduce_leftovers(section);
  forecast_->learn();
  if (planner_->review(section, forecast_->last_arrivals(), context_.transport.channel())) {
    forecast_->adopt(planner_->plan());
    adopt_plan();
    replans_.add(planner_->causes());
  }
}

void ReplicateEngine::reduce_leftovers(const Section& section) {
  if (inventory_.route().hooked) {
    hook_buckets_.pack(section, counts_);
  } else {
    bucketred::settle(section, context_, counts_);
  }
}

// The ledger spoke of the old roster, so the ranks say again what they have.
void ReplicateEngine::settle_new_roster() {
  const size_t count = size();
  Ledger ledger({&count, 1});
  const Section section = ledger.section(0);
  mark_gradients(section);
  ledger.exchange(context_.transport.channel());
  reduce_leftovers(section);
}

void ReplicateEngine::abandon() {
  for (Bucket& bucket : buckets_) bucket.wait();
}

void ReplicateEngine::end_round() {
  for (Bucket& bucket : buckets_) {
    bucket.end_round();
    if (context_.options.lazy_buckets) bucket.release();
  }
  launched_ = 0;
  has_backward_ended_ = false;
}

}  // namespace bucketred
