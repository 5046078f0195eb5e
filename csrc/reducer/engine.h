#pragma once

#include <chrono>

#include "autograd/backward_end_hook.h"
#include "comm/packer.h"
#include "reducer/memory_check.h"
#include "reducer/nonfinite_flags.h"
#include "reducer/observer.h"
#include "reducer/originals.h"

namespace bucketred {

// The parts of a Reducer that its engine and its observers work with. It outlives them.
struct EngineContext {
  const SlotTable& slot_table;
  const Options& options;
  Transport& transport;
  Streams& streams;
  NonfiniteFlags& nonfinite;
  MemoryCheck& memory;  // For all that is allocated after the ledger.
  const JoinStatus& join_status;
  Originals* originals;  // Null unless a round may have to be undone.

  Counts& counts;  // Of the round.
  const std::optional<std::chrono::steady_clock::time_point>& backward_ended;
  const Observers& observers;
  std::vector<std::string>& warnings;  // For the user, once the group is idle.

  // Runs once the round has completed for good. It may call the user's code, and raise.
  std::function<void()>& after_round;

  int divisor() const {
    return options.placement.divisor.value_or(join_status.divisor.value_or(transport.size()));
  }

  Scaling scaling(at::ScalarType wire, c10::Device device) const {
    const bool is_cast = slot_table.route().wire.has_value();
    return Scaling::of(transport.has_fused_sum(device), is_cast, wire, divisor());
  }
};

// Moves one wrapper's gradients: whole to every rank (replicate/), or a slice to each (shard/). The
// Reducer keeps the roster, the buffers and the ledger, and calls these in the order given here,
// under the group's lock.
class Engine {
 public:
  struct Traits {
    bool reduces_always = false;          // Even a backward inside `no_sync()` is a round.
    bool has_collective_step = false;     // A rank at its optimizer serves the others' rounds.
    const char* capture_error = nullptr;  // If set, not even a local backward can be captured.
  };

  struct Status {
    int64_t plans = 0, buckets = 0, bucket_bytes = 0;
    bool has_tried_plan = true;  // Its buckets have been through a round. The same on all ranks.
    double seconds_held_up = 0;  // How long this round's backward has waited for other ranks.
  };

  struct Arrival {
    const autograd::BackwardEndHook* round;  // Null in a backward that stays local.
    bool is_nested;                          // It comes from a reentrant backward.
  };

  enum class Launch {
    packed,         // The buckets that are packed, as far as plan order allows.
    all,            // The rest too, with zeros for missing gradients.
    one_at_a_time,  // All, for a void round that may lack memory: each new bucket is freed again.
  };

  enum class Release {
    gradients,  // Buckets that are packed later carry zeros.
    module,     // And its memory. The engine can still match the other ranks' collectives.
    transport,  // All that refers to it.
  };

  virtual ~Engine() = default;

  const Traits& traits() const { return traits_; }
  const Status& status() const { return status_; }

  // Lays its buckets out for a roster with new parameters. Collective.
  virtual void rebuild() = 0;

  // Whether it holds gradients that must go through a round before an optimizer's step.
  virtual bool needs_round() const { return false; }

  virtual void begin_round() = 0;

  // Autograd has added to the slot's `.grad`. Returns whether that has filled a bucket. In a round
  // it is also called for a slot that only reports arrivals, and is no parameter.
  virtual bool on_gradient(Slot& slot, const Arrival& arrival) = 0;

  // Launches the buckets of a plan, if it has one. Returns whether all of them have left.
  virtual bool launch(Launch /*which*/) { return true; }

  // Packs the rest, marks what this rank has, and sets each slot's `delivery`. Throws for a
  // gradient that can have no mean.
  virtual void report(Section section) = 0;

  // Reads the merged ledger while buckets may still travel. If it throws, it does on all ranks.
  virtual void review(const Section& section) = 0;

  // Waits for the buckets, and puts their means in place.
  virtual void hand_back(const Section&) {}

  // Reduces what has not been sent. Collective. If the section says `parameters_changed`, its marks
  // are about the old roster, and `rebuild` follows.
  virtual void settle(const Section& section) = 0;

  // Ends every round. In a void one, it waits for what is in flight and discards it.
  virtual void end_round() = 0;

  virtual void release(Release what) = 0;

 protected:
  Traits traits_;
  Status status_;
};

}  // namespace bucketred
