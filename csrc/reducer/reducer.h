#pragma once

#include <chrono>

#include "reducer/engine.h"
#include "reducer/values.h"

namespace bucketred {

class Courier;

// One wrapper's share of a round, carried out on tensors. Its group decides what happens when, and
// calls it under the group's lock.
class Reducer {
 public:
  Reducer(std::unique_ptr<Owner> owner, Options options, Transport& transport, Courier& courier,
          const Attendance& attendance, Slot::OnArrival on_arrival);

  // Agrees on the first roster and plan, and takes rank 0's values. Collective.
  void start();

  // Gives every rank the parameters and buffers of `source`, between rounds. Collective.
  void sync_values(int source);

  // Lets go of the module and its memory. It can still match the collectives of a rank that has
  // not closed its wrapper yet.
  void close();

  Inventory& inventory() { return inventory_; }
  Engine& policy() { return *policy_; }
  const Options& options() const { return options_; }
  bool is_closed() const { return !inventory_.owner(); }
  bool is_ordered() const { return ordered_; }
  const std::vector<c10::Device>& devices() const { return devices_; }
  bool is_on_device() const { return on_device_; }

  // NCCL picks an algorithm by size, and holds the first launch of each until all ranks make it.
  // That must not happen in the middle of backward.
  bool may_launch_before_ledger() const {
    return !ordered_ || !on_device_ || policy_->has_tried_plan();
  }

  size_t size() const { return inventory_.roster().parameters.size(); }
  Stats stats(bool detail) const;

  // Whether the module has changed, or has gradients, in a way that no round has seen.
  bool needs_round();

  // During backward.

  // Whether a task that runs part of its graph will add to any `.grad` of this wrapper.
  bool will_accumulate(const autograd::Task& task) const;

  // A local backward leaves gradients that a later round will take.
  void arrive_locally(Slot& slot, const at::Tensor& incoming);

  // A CUDA graph has recorded the addresses of the gradients, so they must stay where they are.
  void pin_gradients();

  void begin_round();
  void arrive(Slot& slot, const at::Tensor& incoming, bool nested);

  // After backward, in this order.

  void end_backward();

  // Packs the rest, and says what this rank has. Throws for a gradient that can have no mean.
  void report(Section section, bool has_backward);

  // Does nothing unless the round may have to be undone.
  void keep_originals();

  // Learns what happened on all ranks, for which this one has waited so long. Collective. If the
  // wrapper is strict it may throw, on all ranks.
  void keep_journal(const Section& section, bool is_final, double seconds_waited);

  // Puts every mean in its place, and prepares the next round. If the ranks' parameters differ it
  // throws, on all of them. Buffers wait for a round that `is_final` on all ranks.
  void complete(const Section& section, bool is_final);

  // Or, instead of `complete`: waits for what is in flight, and discards it.
  void abandon();

  // Where rounds are transactions, one of these ends each. The second puts this rank's own
  // gradients back, and forgets all that was agreed with the others, so that other ranks may
  // follow.
  void commit();
  void undo();

  // These call into Python, which may raise. The first follows `complete`.
  void run_hook();
  void notify_owner(Owner::Event event);

  // Drops all gradients. Buckets that are packed later carry zeros.
  void clear_gradients();

  // The transport is about to go. Drops the gradients, and all that refers to it.
  void break_off();

 private:
  using Clock = std::chrono::steady_clock;

  void note_arrival(Slot& slot, const at::Tensor& incoming);
  std::vector<Journal::Sighting> sightings(bool has_backward) const;
  void adopt(Roster roster);
  void plan_afresh();
  void plan_for_new_roster();
  void sync_new_values();
  std::vector<size_t> sync(std::vector<ValueSync::Item> items);
  void end_round(bool aborted);

  const Options options_;
  Transport& transport_;
  Inventory inventory_;
  Streams streams_;
  Probe probe_;
  MemoryCheck memory_;
  Originals originals_;
  const Bucket::Context context_;

  std::vector<c10::Device> devices_;
  bool ordered_ = false;
  bool on_device_ = false;
  std::optional<ValueSync> buffers_;  // Made before the ledger, which can still report a failure.
  bool owes_buffers_ = false;         // The last round was not final on all ranks.

  std::optional<Clock::time_point> began_, backward_ended_;
  RoundRecord record_;
  bool is_recorded_ = false;  // The round is in `stats_`, and has not committed.
  Stats stats_;
  Journal journal_;
  Waits waits_;
  bool is_empty_ = false;  // This rank has neither a backward nor a gradient in the round.
  Replans replans_;
  PlanCauses causes_;  // Of the plan that a new roster calls for.

  // For the owner, at the end of the round.
  bool roster_changed_ = false;
  std::vector<std::string> warnings_;

  std::unique_ptr<Engine> policy_;
};

}  // namespace bucketred
