#include "reducer/overlap.h"

#include <algorithm>

namespace bucketred {

bool Overlap::allows(const Reducer& reducer, const Attendance& attendance,
                     const Transport& transport) const {
  // The courier's launches fall at other points of backward on each rank, so these follow them all.
  if (!reducer.options().overlap || courier_.has_lanes()) return false;
  if (!reducer.is_ordered()) return true;
  // A rank that has joined launches only after the ledger, which a device sync here would hold up.
  if (attendance.buffer_source) return false;
  // A forecast from a checkpoint is ready before any backward has shown its collectives.
  const bool is_watched = std::ranges::any_of(wrappers_, [&](const auto& pair) {
    return pair.second.reducer.get() == &reducer && pair.second.is_watched;
  });
  return is_watched && !crowded_ && !transport.has_company() && !communicates();
}

bool Overlap::allows_shards() const {
  return std::ranges::all_of(wrappers_, [](const auto& pair) {
    const Options& options = pair.second.reducer->options();
    return options.stage == 0 || options.overlap;
  });
}

Courier::Traffic Overlap::traffic(const Transport& transport) const {
  const bool is_watched = std::ranges::all_of(wrappers_, [](const auto& pair) {
    return pair.second.reducer->options().stage == 0 || pair.second.is_watched;
  });
  const bool has_company = transport.has_company();
  Courier::Traffic traffic{Courier::Pace::free, has_company || is_talkative_ || !is_watched};
  if (!allows_shards() || (shards_in_order() && has_company)) {
    traffic.pace = Courier::Pace::at_end;
  } else if (shards_in_order() && (!is_watched || crowded_ || communicates())) {
    traffic.pace = Courier::Pace::lock_step;
    traffic.foreign = count_foreign().since_last_round;
  }
  return traffic;
}

void Overlap::begin_round(const Reducer& reducer) {
  if (courier_.has_lanes() && !is_talkative_ && !all_at_start_) {
    all_at_start_ = process_.all_collectives();
  }
  if (reducer.is_ordered() && !crowded_ && !foreign_at_start_) {
    foreign_at_start_ = process_.foreign_collectives();
  }
}

Foreign Overlap::review_backward() {
  is_talkative_ |= all_at_start_ && process_.all_collectives() != *all_at_start_;
  Foreign foreign = count_foreign();
  foreign.in_earlier_backward = crowded_;
  return foreign;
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
