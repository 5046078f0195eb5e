#include "replicate/replicate_engine.h"

#include <unordered_set>

namespace bucketred {

using Mark = Section::Mark;

// Raise it when a planner or a forecast passes other fields. Older archives are then left unused.
constexpr int64_t kArchiveFormat = 1;

void ReplicateEngine::rebuild() {
  std::vector<RosterEntry> parameters = slot_table_.roster().parameters;
  for (RosterEntry& parameter : parameters) parameter.unbucketed |= slot_table_.route().hooked;
  planner_.emplace(std::move(parameters), context_.options.caps);
  forecast_.emplace(planner_->plan());
  adopt_plan();
}

// The Reducer itself tells the observers of a plan that has no `causes` but its roster.
void ReplicateEngine::adopt_plan(const PlanCauses& causes) {
  status_.has_tried_plan = false;
  buckets_.clear();
  for (const BucketPlan& plan : planner_->plan().buckets) {
    buckets_.emplace_back(plan, static_cast<int>(buckets_.size()), context_);
  }
  ++status_.plans;
  count_buckets();
  if (causes.empty()) return;
  for (const auto& observer : context_.observers) observer->on_replan(causes);
}

void ReplicateEngine::count_buckets() {
  status_.buckets = std::ssize(buckets_) + hook_buckets_.count();
  status_.bucket_bytes = hook_buckets_.bytes();
  for (const Bucket& bucket : buckets_) status_.bucket_bytes += bucket.bytes();
}

std::vector<int64_t> ReplicateEngine::save_history() {
  Archive archive;
  archive.expect(kArchiveFormat);
  planner_->serialize(archive);
  forecast_->serialize(archive);
  return archive.numbers();
}

void ReplicateEngine::load_history(std::vector<int64_t> history) {
  Archive archive(std::move(history));
  archive.expect(kArchiveFormat);
  Planner planner = *planner_;
  planner.serialize(archive);
  const uint64_t digest = archive.digest();  // Each rank has its own, and all need one plan.
  Forecast forecast(planner.plan());
  forecast.serialize(archive);
  uint64_t words[] = {archive.has_failed(), digest, ~digest};
  context_.transport.channel().all_reduce_or({"the loading of a checkpoint's plan"}, words);
  if (words[0] || words[1] != ~words[2]) return;
  const bool is_new = planner.plan() != planner_->plan();
  planner_ = std::move(planner);
  forecast_ = std::move(forecast);
  if (is_new) adopt_plan({{PlanCause::Kind::checkpoint}});
}

bool ReplicateEngine::on_gradient(Slot& slot, const Arrival& arrival) {
  if (!arrival.round) {
    const Plan& plan = planner_->plan();
    if (slot.index && plan.bucket_of[*slot.index] != Plan::kOutside) {
      buckets_[plan.bucket_of[*slot.index]].accumulate_in_view(plan.member_of[*slot.index]);
    }
    return false;
  }
  if (slot.index) {
    context_.counts.repeated_arrivals += forecast_->arrive(*slot.index, arrival.is_nested);
  }
  if (!is_guessing_) {
    const std::optional<autograd::Task> outermost = arrival.round->outermost();
    if (!outermost) return false;
    is_guessing_ = true;
    // Tells the forecast which parameters autograd's graph will reach.
    forecast_->start_guessing([&](Index index) {
      prefetch_beyond(slot_table_.parameters(), index);
      const Slot* each = slot_table_.parameter(index);
      if (!each || !each->tensor.requires_grad()) return Forecast::Expectation::none;
      return outermost->will_accumulate(each->tensor) ? Forecast::Expectation::direct
                                                      : Forecast::Expectation::unlisted;
    });
  }
  return pack_ready(slot);
}

// Packs what the forecast calls final, and returns whether that completed a bucket. It keeps to the
// device of the last arrival: another device's thread may be adding to a gradient right now.
bool ReplicateEngine::pack_ready(const Slot& arrived) {
  const c10::Device device = arrived.tensor.device();
  if (arrived.index && forecast_->is_final(*arrived.index)) {
    const Plan& plan = planner_->plan();
    Bucket& bucket = buckets_[plan.bucket_of[*arrived.index]];
    bucket.prefetch_after(plan.member_of[*arrived.index]);
    if (bucket.is_open() && bucket.device() == device) bucket.offer(plan.member_of[*arrived.index]);
  }
  return 0 < std::erase_if(forecast_->ready(), [&](int32_t number) {
           if (buckets_[number].device() != device) return false;
           if (buckets_[number].is_open()) buckets_[number].pack();
           return true;
         });
}

bool ReplicateEngine::launch(Launch which) {
  while (launched_ < buckets_.size()) {
    Bucket& bucket = buckets_[launched_];
    if (which == Launch::packed && bucket.is_open()) return false;
    const bool had_memory = bucket.has_memory();
    if (bucket.is_open()) bucket.pack();
    bucket.launch();
    ++launched_;
    context_.counts.bytes_sent += bucket.bytes();
    context_.counts.early_launches += !context_.backward_ended;
    if (which != Launch::one_at_a_time || had_memory) continue;
    bucket.wait();
    bucket.release();
  }
  return true;
}

void ReplicateEngine::report(Section section) {
  for (Bucket& bucket : buckets_) {
    if (bucket.is_open()) bucket.pack();
  }
  check_gradients();
  mark_gradients(section);
  for (Slot* slot : slot_table_.parameters()) {
    if (!slot) continue;
    const bool is_left = slot->leftover().defined();
    const bool is_late = is_left && planner_->plan().bucket_of[*slot->index] != Plan::kOutside;
    slot->delivery = is_late                            ? Slot::Delivery::late
                     : is_left || slot->taken.defined() ? Slot::Delivery::on_time
                                                        : Slot::Delivery::none;
  }
  section.set(Section::Flag::allocates,
              section.any(Mark::dense) || section.any(Mark::sparse) || slot_table_.route().hooked ||
                  std::ranges::any_of(buckets_, &Bucket::allocates_to_hand_back));
  section.set(Section::Flag::disordered, buckets_.size() > 1 && forecast_->disordered());
}

// Autograd may leave two parameters with one gradient's memory, as for `a[None] + b[None]`. Their
// means may differ, so the second gets a copy.
void ReplicateEngine::check_gradients() {
  std::unordered_set<const void*> addresses;
  for (const auto& slot : slot_table_.slots()) {
    if (!slot->is_parameter()) continue;
    for (at::Tensor* gradient : {&slot->taken, &slot->grad()}) {
      if (!gradient->defined() || (slot->is_in_bucket && gradient == &slot->taken)) continue;
      slot->check_shape(*gradient);
      if (!kernels::is_plain(*gradient) || BucketView::is_view_storage(gradient->storage()))
        continue;
      if (gradient->numel() > 0 && !addresses.insert(gradient->const_data_ptr()).second) {
        context_.streams.join(gradient->device());
        *gradient = gradient->clone();
      }
    }
  }
}

void ReplicateEngine::mark_gradients(Section section) const {
  for (Index index = 0; index < size(); ++index) {
    const Slot* slot = slot_table_.parameter(index);
    if (!slot) continue;
    if (slot->taken.defined() || slot->holds_mean) section.set(Mark::packed, index);
    if (const at::Tensor& leftover = slot->leftover(); leftover.defined()) {
      section.set(leftover.layout() == at::kStrided ? Mark::dense : Mark::sparse, index);
    }
  }
}

void ReplicateEngine::review(const Section& section) {
  for (Index index = 0; index < size(); ++index) {
    const Slot* slot = slot_table_.parameter(index);
    if (!slot) continue;
    context_.counts.late_gradients += slot->delivery == Slot::Delivery::late;
    if (slot->delivery != Slot::Delivery::none) continue;
    if (section.is_used(index)) {
      ++context_.counts.missing_gradients;
    } else {
      context_.counts.unused_gradients += slot->tensor.requires_grad();
    }
  }
}

void ReplicateEngine::hand_back(const Section& section) {
  status_.has_tried_plan = true;
  for (Bucket& bucket : buckets_) {
    bucket.wait();
    context_.streams.join(bucket.device());
    context_.memory.attempt([&] { bucket.hand_back(section); });
  }
}

void ReplicateEngine::settle(const Section& section) {
  ControlChannel& channel = context_.transport.channel();
  if (section.has(Section::Flag::parameters_changed)) {
    // The ledger spoke of the old roster, so the ranks say again what they have.
    const size_t count = size();
    Ledger ledger({&count, 1});
    mark_gradients(ledger.section(0));
    ledger.exchange(channel);
    return reduce_leftovers(ledger.section(0));
  }
  reduce_leftovers(section);
  forecast_->learn();
  if (planner_->review(section, forecast_->last_arrivals(), channel)) {
    forecast_->adopt(planner_->plan());
    adopt_plan(planner_->causes());
  }
}

void ReplicateEngine::end_round() {
  for (Bucket& bucket : buckets_) bucket.wait();
  for (Bucket& bucket : buckets_) {
    bucket.end_round();
    if (context_.options.lazy_buckets) bucket.release();
  }
  is_guessing_ = false;
  launched_ = 0;
}

void ReplicateEngine::release(Release what) {
  if (what == Release::transport) {
    buckets_.clear();
    return count_buckets();
  }
  hook_buckets_.discard();
  if (what != Release::module) return;
  for (Bucket& bucket : buckets_) bucket.release();
}

}  // namespace bucketred
