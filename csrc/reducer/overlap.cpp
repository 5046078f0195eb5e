#include "reducer/overlap.h"

#include <algorithm>

namespace bucketred {

bool Overlap::allows(const Reducer& reducer, const Attendance& attendance) const {
  return allows_when_alone(reducer, attendance) && !(reducer.is_ordered() && has_neighbour_);
}

bool Overlap::is_possible(const Attendance& attendance) const {
  if (courier_.has_param_groups())
    return shards_in_order() && allows_shards() && !needs_lock_step();
  return std::ranges::any_of(wrappers_, [&](const auto& pair) {
    const Reducer& reducer = *pair.second.reducer;
    return reducer.is_ordered() && allows_when_alone(reducer, attendance);
  });
}

bool Overlap::allows_when_alone(const Reducer& reducer, const Attendance& attendance) const {
  // The courier's launches fall at other points of backward on each rank, so these follow them all.
  if (!reducer.options().overlap || courier_.has_param_groups()) return false;
  if (!reducer.is_ordered()) return true;
  // A rank that has joined runs the user's collectives at other points than these do.
  if (attendance.buffer_source) return false;
  // A forecast from a checkpoint is ready before any backward has shown its collectives.
  const bool is_watched = std::ranges::any_of(wrappers_, [&](const auto& pair) {
    return pair.second.reducer.get() == &reducer && pair.second.is_watched;
  });
  return is_watched && !crowded_ && !communicates();
}

bool Overlap::allows_shards() const {
  return std::ranges::all_of(wrappers_, [](const auto& pair) {
    const Options& options = pair.second.reducer->options();
    return options.stage == 0 || options.overlap;
  });
}

bool Overlap::are_shards_watched() const {
  return std::ranges::all_of(wrappers_, [](const auto& pair) {
    return pair.second.reducer->options().stage == 0 || pair.second.is_watched;
  });
}

bool Overlap::needs_lock_step() const {
  return shards_in_order() && (!are_shards_watched() || crowded_ || communicates());
}

bool Overlap::neighbour_holds_shards() const {
  return has_neighbour_ && shards_in_order() && allows_shards();
}

Courier::Traffic Overlap::traffic() const {
  const bool may_block = has_neighbour_ || is_talkative_ || !are_shards_watched();
  Courier::Traffic traffic{Courier::Pace::free, may_block};
  if (!allows_shards() || neighbour_holds_shards()) {
    traffic.pace = Courier::Pace::at_end;
  } else if (needs_lock_step()) {
    traffic.pace = Courier::Pace::lock_step;
    traffic.foreign = count_foreign().since_last_round;
  }
  return traffic;
}

void Overlap::begin_round(const Reducer& reducer) {
  if (courier_.has_param_groups() && !is_talkative_ && !all_at_start_) {
    all_at_start_ = process_.all_collectives();
  }
  if (reducer.is_ordered() && !crowded_ && !foreign_at_start_) {
    foreign_at_start_ = process_.foreign_collectives();
  }
}

Foreign Overlap::review_backward() {
  is_talkative_ |= all_at_start_ && process_.all_collectives() != *all_at_start_;
  Foreign foreign = count_foreign();
  foreign.in_earlier_backward = crowded_ || will_be_crowded_;
  return foreign;
}

void Overlap::end_backward() {
  foreign_at_start_ = all_at_start_ = std::nullopt;
  has_neighbour_ = false;
}

void Overlap::come_to_rest() {
  if (shards_in_order()) foreign_at_rest_ = process_.foreign_collectives();
}

Foreign Overlap::count_foreign() const {
  if (!foreign_at_start_ && !shards_in_order()) return {};
  const uint64_t now = process_.foreign_collectives();
  return {now - foreign_at_start_.value_or(now), now - foreign_at_rest_};
}

bool Overlap::shards_in_order() const {
  return std::ranges::any_of(wrappers_, [](const auto& pair) {
    return pair.second.reducer->options().stage > 0 && pair.second.reducer->is_ordered();
  });
}

bool Overlap::communicates() const {
  return std::ranges::any_of(
      wrappers_, [](const auto& pair) { return pair.second.reducer->inventory().communicates(); });
}

}  // namespace bucketred
