#include "core/forecast.h"

#include <algorithm>

#include "core/prefetch.h"

namespace bucketred {
namespace {

constexpr uint32_t kRoundsOfDistrust = 64;

// Arrivals must be this many buckets beyond a horizon to count as past it.
constexpr int32_t kWellPast = 2;

}  // namespace

Forecast::Forecast(const Plan& plan) : parameters_(plan.bucket_of.size()) { adopt(plan); }

void Forecast::adopt(const Plan& plan) {
  for (Parameter& parameter : parameters_) parameter.bucket = Plan::kOutside;
  buckets_.clear();
  for (const BucketPlan& bucket : plan.buckets) {
    const auto number = static_cast<int32_t>(buckets_.size());
    buckets_.push_back({bucket.at_end ? Stage::at_end : Stage::waiting, number});
    if (bucket.at_end) continue;
    for (const Member& member : bucket.members) {
      parameters_[member.index].bucket = number;
      parameters_[member.index].numel = member.numel;
    }
  }
  widen_horizons();
}

void Forecast::begin_round() {
  for (Parameter& parameter : parameters_) {
    parameter.nested = 0;
    parameter.arrived_directly = false;
  }
  log_.clear();
  ready_.clear();
  guessing_ = false;
  frontier_ = first_waiting_ = 0;
}

void Forecast::start_guessing(const std::function<Expectation(Index)>& expectation_of) {
  if (!has_history_) return;
  for (Bucket& bucket : buckets_) {
    if (bucket.stage == Stage::ready) bucket.stage = Stage::waiting;
    bucket.awaits_direct = bucket.awaits_nested = 0;
  }
  for (Index index = 0; index < parameters_.size(); ++index) {
    Parameter& p = parameters_[index];
    if (p.bucket == Plan::kOutside) continue;
    const Expectation expectation = expectation_of(index);
    const bool may_be_new = !p.known && has_nested_ && expectation == Expectation::unlisted;
    p.awaits_direct = expectation == Expectation::direct && !p.arrived_directly;
    p.awaits_nested =
        expectation != Expectation::none && (p.nested < p.expected || p.distrust > 0 || may_be_new);
    buckets_[p.bucket].awaits_direct += p.awaits_direct;
    buckets_[p.bucket].awaits_nested += p.awaits_nested;
  }
  guessing_ = true;
  check_up_to(static_cast<int32_t>(buckets_.size()));
}

bool Forecast::arrive(Index index, bool nested) {
  Parameter& p = parameters_[index];
  if (index >= 4) prefetch(&p - 4);  // Backward mostly runs down the roster.
  const bool repeated = p.arrived_directly || p.nested > 0;
  p.nested += nested;
  p.arrived_directly |= !nested;
  log_.push_back(index);
  if (p.bucket == Plan::kOutside) return repeated;

  const bool advanced = p.bucket > frontier_;
  if (advanced) frontier_ = p.bucket;
  if (!guessing_) return repeated;
  if (p.awaits_direct && p.arrived_directly) {
    p.awaits_direct = false;
    --buckets_[p.bucket].awaits_direct;
  }
  if (p.awaits_nested && p.known && p.distrust == 0 && p.nested >= p.expected) {
    p.awaits_nested = false;
    --buckets_[p.bucket].awaits_nested;
  }
  if (advanced) check_up_to(frontier_);
  check(p.bucket);
  return repeated;
}

void Forecast::check(int32_t number) {
  Bucket& bucket = buckets_[number];
  if (bucket.stage != Stage::waiting || bucket.awaits_direct > 0) return;
  if (bucket.awaits_nested > 0 && frontier_ < bucket.horizon + kWellPast) return;
  bucket.stage = Stage::ready;
  ready_.push_back(number);
}

void Forecast::check_up_to(int32_t end) {
  while (first_waiting_ < end && buckets_[first_waiting_].stage != Stage::waiting) ++first_waiting_;
  for (int32_t number = first_waiting_; number < end; ++number) check(number);
}

std::vector<Index> Forecast::last_arrivals() const {
  std::vector<Index> order;
  std::vector<bool> seen(parameters_.size());
  for (auto index = log_.rbegin(); index != log_.rend(); ++index) {
    if (!seen[*index]) order.push_back(*index);
    seen[*index] = true;
  }
  std::ranges::reverse(order);
  return order;
}

// The clock is the number of elements that have arrived. A gradient always waits for the rest of
// its own bucket; the plan is to blame for the wait beyond that.
bool Forecast::disordered() const {
  std::vector<double> sizes(buckets_.size()), leaves_at(buckets_.size());
  double clock = 0, waited = 0;
  for (Index index : last_arrivals()) {
    const Parameter& p = parameters_[index];
    if (p.bucket == Plan::kOutside) continue;
    const auto numel = static_cast<double>(p.numel);
    clock += numel;
    waited -= numel * clock;
    sizes[p.bucket] += numel;
    leaves_at[p.bucket] = clock;
  }
  double launch = 0;
  for (size_t number = 0; number < buckets_.size(); ++number) {
    launch = std::max(launch, leaves_at[number]);
    waited += sizes[number] * (launch - sizes[number] / 2);
  }
  return waited > clock * clock / 8;
}

void Forecast::learn() {
  for (Parameter& p : parameters_) {
    if (!p.arrived_directly && p.nested == 0) continue;
    if (p.known && p.nested != p.expected) {
      p.distrust = kRoundsOfDistrust;
    } else if (p.distrust > 0) {
      --p.distrust;
    }
    p.known = has_history_ = true;
    p.expected = p.nested;
    has_nested_ |= p.nested > 0;
  }
  widen_horizons();
}

void Forecast::serialize(Archive& archive) {
  for (Parameter& p : parameters_) archive(p.known, p.expected, p.distrust);
  for (Bucket& bucket : buckets_) {
    archive(bucket.horizon);
    archive.require(bucket.horizon < std::ssize(buckets_));
  }
  archive(has_history_, has_nested_);
}

void Forecast::widen_horizons() {
  int32_t frontier = 0;
  for (Index index : log_) {
    const int32_t number = parameters_[index].bucket;
    if (number == Plan::kOutside) continue;
    frontier = std::max(frontier, number);
    buckets_[number].horizon = std::max(buckets_[number].horizon, frontier);
  }
}

}  // namespace bucketred
