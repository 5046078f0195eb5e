#pragma once

#include "autograd/compat.h"
#include "reducer/stats.h"
#include "replicate/bucket.h"

namespace bucketred {

// Where a wrapper's means go: whole to every rank (ReplicateEngine), or a slice to each
// (ShardEngine). The reducer keeps the roster, the values and the round, and leaves the gradients
// to its policy. It is called under the group's lock.
class Engine {
 public:
  virtual ~Engine() = default;

  // The roster is a new one. If its parameters are new too, the second follows. That is collective.
  virtual void note_roster() {}
  virtual void plan_afresh() = 0;

  virtual void describe(Stats& stats) const = 0;

  // Lets go of the module and its memory, and can still match the other ranks' collectives.
  virtual void close() = 0;

  // Whether gradients are here that must go through a round before an optimizer's step.
  virtual bool needs_round() const { return false; }

  // What it has learned from earlier rounds. See Tape. The second is collective, and does nothing
  // unless every rank's numbers fit.
  virtual std::vector<int64_t> habits() { return {}; }
  virtual void resume(std::vector<int64_t> /*habits*/) {}

  // During backward.

  // Whether even a backward that would stay local is a round.
  virtual bool reduces_always() const { return false; }

  virtual void arrive_locally(Slot& slot) = 0;
  virtual void begin_round() = 0;
  virtual void arrive(Slot& slot, bool nested) = 0;

  // The next six are for a policy whose buckets leave by plan, in the group's Schedule.

  virtual void survey(const autograd::Task& /*outermost*/) {}

  // Packs what the forecast calls final, and returns whether that completed a bucket. It keeps to
  // the device of the last arrival: another device's thread may be adding to a gradient right now.
  virtual bool pack_ready(const Slot& /*arrived*/) { return false; }

  // Launches packed buckets, as far as plan order allows. Returns whether all are launched.
  virtual bool launch_packed() { return true; }

  // Whether the buckets of this plan have been through a round. The same on all ranks.
  virtual bool has_tried_plan() const { return true; }

  virtual void launch_all() {}

  // For a void round, which may be void for want of memory. It holds one new bucket at a time, so
  // all ranks must be sure to launch them.
  virtual void launch_all_frugally() {}

  // After backward, in this order.

  virtual void end_backward() {}

  // Gives the group's Courier what is left for it.
  virtual void hand_in() {}

  // Packs the rest, and says what this rank has. Throws for a gradient that can have no mean.
  virtual void report(Section section) = 0;

  // What has become of the gradient of a parameter in the roster. It follows `report`.
  enum class Delivery { none, on_time, late };
  virtual Delivery delivery(const Slot& slot) const = 0;

  // How long this round's backward has stood still for other ranks.
  virtual double seconds_held_up() const { return 0; }

  // Looks at the merged ledger while buckets may still travel. If it throws, it does on all ranks.
  virtual void review(const Section& section) = 0;

  // Puts the means of what has been sent in their place.
  virtual void hand_back(const Section&) {}

  // Reduces what has not been sent. The second is for a round that has changed the roster's
  // parameters, which the ledger did not speak of. Both are collective.
  virtual void settle(const Section&) {}
  virtual void settle_new_roster() = 0;

  // Or, instead of the last three: waits for what is in flight, and discards it.
  virtual void abandon() {}

  virtual void end_round() = 0;

  // Calls into Python, which may raise. It follows a round that has completed.
  virtual void run_hook(Owner&) {}

  // Drops all that it holds of gradients.
  virtual void clear_gradients() = 0;

  // The transport is about to go. Drops all that refers to it.
  virtual void break_off() {}
};

// Throws unless the gradient has the shape of its parameter.
void check_shape(const Slot& slot, const at::Tensor& gradient);

}  // namespace bucketred
