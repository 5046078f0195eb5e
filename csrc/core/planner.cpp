#include "core/planner.h"

#include <algorithm>
#include <bit>

namespace bucketred {
namespace {

constexpr int kUsesToEnter = 2;
constexpr int kLatesToMove = 3;
constexpr uint32_t kMaxPatience = 1 << 20;
constexpr uint64_t kMaxPause = 256;

bool can_enter(const Agreed& parameter) { return !parameter.lazy && !parameter.aside; }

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

Planner::Planner(std::vector<Agreed> parameters, Caps caps)
    : parameters_(std::move(parameters)), caps_(std::move(caps)), habits_(parameters_.size()) {
  for (auto index = static_cast<Index>(parameters_.size()); index-- > 0;) {
    order_.push_back(index);
    if (parameters_[index].trainable && can_enter(parameters_[index])) {
      habits_[index].place = Place::early;
    }
  }
  plan_ = draw();
}

bool Planner::review(const Section& section, std::span<const Index> arrivals,
                     ControlChannel& channel) {
  observe(section);
  if (++rounds_since_plan_ < pause_) return false;

  using Kind = PlanCause::Kind;
  causes_.clear();
  for (Index index = 0; index < habits_.size(); ++index) {
    Habit& habit = habits_[index];
    const Place place = wanted_place(index);
    if (place == habit.place) continue;
    if (place == Place::outside) {
      habit.patience = std::min(2 * habit.patience, kMaxPatience);
      habit.used = 0;
    }
    habit.place = place;
    const Kind entered = place == Place::early ? Kind::used : Kind::late;
    blame(causes_, place == Place::outside ? Kind::idle : entered, parameters_[index].name);
  }
  const bool disordered = disordered_rounds_ >= disorder_patience_;
  if (disordered) causes_.push_back({Kind::disorder});
  if (!order_observed_) causes_.push_back({Kind::order});
  if (causes_.empty()) return false;

  if (disordered) disorder_patience_ *= 2;
  disordered_rounds_ = 0;
  rounds_since_plan_ = 0;
  pause_ = std::min(2 * pause_, kMaxPause);
  order_observed_ |= adopt_order(arrivals, channel);
  Plan next = draw();
  if (next == plan_) return false;
  plan_ = std::move(next);
  return true;
}

void Planner::pass_through(Tape& tape) {
  tape.expect(std::ssize(caps_));
  for (int64_t cap : caps_) tape.expect(cap);
  tape.expect(std::ssize(parameters_));
  std::vector<bool> is_listed(parameters_.size());
  for (Index index = 0; index < parameters_.size(); ++index) {
    tape.expect(parameters_[index].numel());
    tape.expect(can_enter(parameters_[index]) ? parameters_[index].wire_type : -1);
    Habit& habit = habits_[index];
    Index& next = order_[index];
    tape(habit.place, habit.used, habit.late, habit.idle, habit.patience, next);
    const bool is_in = habit.place == Place::early || habit.place == Place::at_end;
    tape.require(is_in ? can_enter(parameters_[index]) : habit.place == Place::outside);
    tape.require(next < is_listed.size() && !is_listed[next]);
    if (tape.is_spoiled()) return;
    is_listed[next] = true;
  }
  tape(order_observed_, disordered_rounds_, disorder_patience_, rounds_since_plan_, pause_);
  plan_ = draw();
}

void Planner::observe(const Section& section) {
  for (Index index = 0; index < habits_.size(); ++index) {
    Habit& habit = habits_[index];
    const bool left_over = section.has(Section::Mark::dense, index);
    const bool used = left_over || section.has(Section::Mark::packed, index);
    habit.used = static_cast<uint16_t>(habit.used << 1 | used);
    habit.late =
        static_cast<uint16_t>(habit.late << 1 | (left_over && habit.place == Place::early));
    habit.idle = used ? 0 : std::min(habit.idle + 1, kMaxPatience);
  }
  disordered_rounds_ = section.has(Section::Flag::disordered) ? disordered_rounds_ + 1 : 0;
}

Planner::Place Planner::wanted_place(Index index) const {
  const Habit& habit = habits_[index];
  if (habit.place == Place::outside) {
    const bool awake = std::popcount(habit.used) >= kUsesToEnter;
    return awake && can_enter(parameters_[index]) ? Place::early : Place::outside;
  }
  if (habit.idle >= habit.patience) return Place::outside;
  return std::popcount(habit.late) >= kLatesToMove ? Place::at_end : habit.place;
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

Plan Planner::draw() const {
  std::vector<Index> early, late;
  for (Index index : order_) {
    if (habits_[index].place == Place::early) early.push_back(index);
    if (habits_[index].place == Place::at_end) late.push_back(index);
  }
  return make_plan(parameters_, early, late, caps_);
}

}  // namespace bucketred
