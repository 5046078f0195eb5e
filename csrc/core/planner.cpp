#include "core/planner.h"

#include <algorithm>
#include <bit>

namespace bucketred {
namespace {

constexpr int kUsesToEnter = 2;
constexpr int kLatesToMove = 3;
constexpr uint32_t kMaxIdleLimit = 1 << 20;
constexpr uint64_t kMaxPause = 256;

bool can_enter(const RosterEntry& parameter) { return !parameter.lazy && !parameter.unbucketed; }

// The arrivals of the rank that saw most of the model. Ranks that took different branches have no
// common clock, so a blend of their orders would be worse than any one of them.
std::vector<Index> fullest_order(std::span<const Index> arrivals, size_t parameters,
                                 ControlChannel& channel) {
  std::vector<uint64_t> counts(channel.size());
  counts[channel.rank()] = arrivals.size();
  channel.all_reduce_or({"the choice of a rank to plan by"}, counts);
  const auto fullest = std::ranges::max_element(counts);
  std::vector<uint64_t> order(std::min<uint64_t>(*fullest, parameters));
  if (fullest - counts.begin() == channel.rank()) std::ranges::copy(arrivals, order.begin());
  channel.all_reduce_or({"the planning of buckets"}, order);
  std::erase_if(order, [&](uint64_t index) { return index >= parameters; });
  return {order.begin(), order.end()};
}

}  // namespace

Planner::Planner(std::vector<RosterEntry> parameters, Caps caps)
    : parameters_(std::move(parameters)), caps_(std::move(caps)), usage_(parameters_.size()) {
  for (auto index = static_cast<Index>(parameters_.size()); index-- > 0;) {
    order_.push_back(index);
    if (parameters_[index].trainable && can_enter(parameters_[index])) {
      usage_[index].region = Region::early;
    }
  }
  plan_ = build_plan();
}

bool Planner::review(const Section& section, std::span<const Index> arrivals,
                     ControlChannel& channel) {
  observe(section);
  if (++rounds_since_plan_ < pause_) return false;

  using Kind = PlanCause::Kind;
  causes_.clear();
  for (Index index = 0; index < usage_.size(); ++index) {
    Usage& usage = usage_[index];
    const Region region = wanted_region(index);
    if (region == usage.region) continue;
    if (region == Region::outside) {
      usage.idle_limit = std::min(2 * usage.idle_limit, kMaxIdleLimit);
      usage.used = 0;
    }
    usage.region = region;
    const Kind entered = region == Region::early ? Kind::used : Kind::late;
    add_cause(causes_, region == Region::outside ? Kind::idle : entered, parameters_[index].name);
  }
  const bool disordered = disordered_rounds_ >= disorder_limit_;
  if (disordered) causes_.push_back({Kind::disorder});
  if (!order_observed_) causes_.push_back({Kind::order});
  if (causes_.empty()) return false;

  if (disordered) disorder_limit_ *= 2;
  disordered_rounds_ = 0;
  rounds_since_plan_ = 0;
  pause_ = std::min(2 * pause_, kMaxPause);
  order_observed_ |= adopt_order(arrivals, channel);
  Plan next = build_plan();
  if (next == plan_) return false;
  plan_ = std::move(next);
  return true;
}

void Planner::serialize(Archive& archive) {
  archive.expect(std::ssize(caps_));
  for (int64_t cap : caps_) archive.expect(cap);
  archive.expect(std::ssize(parameters_));
  std::vector<bool> is_listed(parameters_.size());
  for (Index index = 0; index < parameters_.size(); ++index) {
    archive.expect(parameters_[index].numel());
    archive.expect(can_enter(parameters_[index]) ? parameters_[index].wire_type : -1);
    Usage& usage = usage_[index];
    Index& next = order_[index];
    archive(usage.region, usage.used, usage.late, usage.idle, usage.idle_limit, next);
    const bool is_in = usage.region == Region::early || usage.region == Region::at_end;
    archive.require(is_in ? can_enter(parameters_[index]) : usage.region == Region::outside);
    archive.require(next < is_listed.size() && !is_listed[next]);
    if (archive.has_failed()) return;
    is_listed[next] = true;
  }
  archive(order_observed_, disordered_rounds_, disorder_limit_, rounds_since_plan_, pause_);
  plan_ = build_plan();
}

void Planner::observe(const Section& section) {
  for (Index index = 0; index < usage_.size(); ++index) {
    Usage& usage = usage_[index];
    const bool left_over = section.has(Section::Mark::dense, index);
    const bool used = left_over || section.has(Section::Mark::packed, index);
    usage.used = static_cast<uint16_t>(usage.used << 1 | used);
    usage.late =
        static_cast<uint16_t>(usage.late << 1 | (left_over && usage.region == Region::early));
    usage.idle = used ? 0 : std::min(usage.idle + 1, kMaxIdleLimit);
  }
  disordered_rounds_ = section.has(Section::Flag::disordered) ? disordered_rounds_ + 1 : 0;
}

Planner::Region Planner::wanted_region(Index index) const {
  const Usage& usage = usage_[index];
  if (usage.region == Region::outside) {
    const bool awake = std::popcount(usage.used) >= kUsesToEnter;
    return awake && can_enter(parameters_[index]) ? Region::early : Region::outside;
  }
  if (usage.idle >= usage.idle_limit) return Region::outside;
  return std::popcount(usage.late) >= kLatesToMove ? Region::at_end : usage.region;
}

// A parameter that did not arrive stays right behind the one that it followed before.
bool Planner::adopt_order(std::span<const Index> arrivals, ControlChannel& channel) {
  const std::vector<Index> seen = fullest_order(arrivals, parameters_.size(), channel);
  std::vector<size_t> position(parameters_.size());
  for (size_t i = 0; i < seen.size(); ++i) position.at(seen[i]) = 2 * (i + 1);
  size_t previous = 0;
  for (Index index : order_) {
    if (position[index] == 0) position[index] = previous | 1;
    previous = position[index];
  }
  std::ranges::stable_sort(order_, {}, [&](Index index) { return position[index]; });
  return !seen.empty();
}

Plan Planner::build_plan() const {
  std::vector<Index> early, late;
  for (Index index : order_) {
    if (usage_[index].region == Region::early) early.push_back(index);
    if (usage_[index].region == Region::at_end) late.push_back(index);
  }
  return make_plan(parameters_, early, late, caps_);
}

}  // namespace bucketred
