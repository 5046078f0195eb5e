#pragma once

#include <cstdint>
#include <deque>

#include "core/journal.h"
#include "core/replans.h"
#include "core/waits.h"

namespace bucketred {

// What happened to one wrapper on this rank, in one round or summed over all.
struct Counts {
  int64_t arrivals = 0;
  int64_t repeated_arrivals = 0;
  int64_t late_gradients = 0;
  int64_t missing_gradients = 0;
  int64_t unused_gradients = 0;
  int64_t early_launches = 0;
  int64_t bytes_sent = 0;
  int64_t bytes_resent = 0;
};

struct Counter {
  const char* name;
  int64_t Counts::* field;
};

inline constexpr Counter kCounters[] = {
    {"arrivals", &Counts::arrivals},
    {"repeated_arrivals", &Counts::repeated_arrivals},
    {"late_gradients", &Counts::late_gradients},
    {"missing_gradients", &Counts::missing_gradients},
    {"unused_gradients", &Counts::unused_gradients},
    {"early_launches", &Counts::early_launches},
    {"bytes_sent", &Counts::bytes_sent},
    {"bytes_resent", &Counts::bytes_resent},
};

struct RoundRecord {
  Counts counts;
  bool aborted = false;
  double backward_seconds = 0;  // From the round's first event to backward's last node.
  double check_seconds = 0;     // The part of that spent looking for changes to the module.
  double exposed_seconds = 0;   // From there until the gradients were back.
};

struct Stats {
  static constexpr size_t kRecent = 64;

  int64_t rounds = 0;
  int64_t aborted_rounds = 0;
  int64_t plans = 0;
  int64_t buckets = 0;
  int64_t bucket_bytes = 0;
  bool shared_memory = false;
  Counts totals;
  double backward_seconds = 0, exposed_seconds = 0;
  std::deque<RoundRecord> recent;

  // These speak of all ranks. The first three are the detail.
  std::vector<Finding> findings;
  int64_t findings_as_of = 0;
  std::deque<Replan> replans;
  Waits::Comparison waits;

  void add(const RoundRecord& round) {
    ++rounds;
    aborted_rounds += round.aborted;
    backward_seconds += round.backward_seconds;
    exposed_seconds += round.exposed_seconds;
    for (const Counter& counter : kCounters) totals.*counter.field += round.counts.*counter.field;
    if (recent.size() == kRecent) recent.pop_front();
    recent.push_back(round);
  }

  // Returns the last round, which then counts no more.
  RoundRecord take_back() {
    const RoundRecord round = recent.back();
    recent.pop_back();
    --rounds;
    aborted_rounds -= round.aborted;
    backward_seconds -= round.backward_seconds;
    exposed_seconds -= round.exposed_seconds;
    for (const Counter& counter : kCounters) totals.*counter.field -= round.counts.*counter.field;
    return round;
  }
};

}  // namespace bucketred
