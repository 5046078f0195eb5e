#pragma once

#include <cstdint>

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

struct RoundRecord {
  Counts counts;
  bool aborted = false;
  double backward_seconds = 0;  // From the round's first event to backward's last node.
  double check_seconds = 0;     // The part of that spent looking for changes to the module.
  double exposed_seconds = 0;   // From there until the gradients were back.
};

}  // namespace bucketred
