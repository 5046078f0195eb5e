#pragma once

#include "core/ledger.h"
#include "replicate/bucket.h"

namespace bucketred {

// Reduces what the buckets did not: residuals, gradients outside the plan, and sparse gradients.
// `.grad` of a parameter marked `packed` must hold the mean of what was packed. Collective, and
// free if the section asks for nothing.
void settle(const Section& section, const EngineContext& context, Counts& counts);

}  // namespace bucketred
