#pragma once

#include "reducer/engine.h"
#include "reducer/inner_slices.h"
#include "reducer/participation.h"
#include "reducer/values.h"

namespace bucketred {

struct GroupState;

// One wrapped module's share of a round: its roster, its buffers and its part of the ledger. Its
// Engine moves the gradients. Its Group decides what happens when, and holds the lock.
class Reducer {
 public:
  Reducer(GroupState& group, std::unique_ptr<ModuleCallbacks> callbacks, Options options,
          Slot::OnArrival on_arrival);

  // Before `start`, it needs an engine, and may get observers. They are built on its context.
  const EngineContext& context() const { return context_; }
  void set_engine(std::unique_ptr<Engine> engine) { engine_ = std::move(engine); }
  void subscribe(std::unique_ptr<RoundObserver> observer) {
    observers_.push_back(std::move(observer));
  }

  // Agrees on the first roster and plan, and takes rank 0's values. Collective.
  void start();

  // Gives every rank the parameters and buffers of `source`, between rounds. Collective.
  // See InnerSlices::sync_values for `slice_sources`.
  void sync_values(int source, std::span<const int> slice_sources);

  // Lets go of the module and its memory. It can still match the collectives of a rank that has
  // not closed its wrapper yet.
  void close();

  SlotTable& slot_table() { return slot_table_; }
  const Observers& observers() const { return observers_; }
  Engine& engine() const { return *engine_; }
  const Options& options() const { return options_; }
  const std::vector<c10::Device>& devices() const { return devices_; }
  size_t size() const { return slot_table_.roster().parameters.size(); }
  bool is_closed() const { return !slot_table_.callbacks(); }
  bool is_ordered() const { return ordered_; }  // See Transport::is_ordered.
  bool is_on_device() const { return on_device_; }
  bool communicates() const { return slot_table_.communicates(); }

  // NCCL picks an algorithm by size, and holds the first launch of each until all ranks make it.
  // That must not happen in the middle of backward.
  bool may_launch_before_ledger() const {
    return !ordered_ || !on_device_ || engine_->status().has_tried_plan;
  }

  // Whether the module has changed, or has gradients, in a way that no round has seen.
  bool needs_round();

  // Whether a local backward has left gradients that no round has taken.
  bool is_accumulating() const;

  // During backward.

  // Whether a task that runs part of its graph will add to any `.grad` of this wrapper.
  bool will_accumulate(const autograd::Task& task) const;

  // Does nothing if the round has begun.
  void begin_round();

  // Returns whether the gradient has filled a bucket.
  bool on_gradient(Slot& slot, const at::Tensor& incoming, const Engine::Arrival& arrival);

  // After backward, in this order.

  void end_backward();

  // Writes this rank's part of the ledger. Throws for a gradient that can have no mean.
  void report(Section section);

  // Copies the gradients that no bucket has taken, if the round may have to be undone.
  void keep_originals();

  // Puts every mean in its place, and prepares the next round. Collective, and an Error that voids
  // the round is thrown on all ranks. Buffers wait for a round that `is_final` on all ranks.
  void complete(const Section& section, bool is_final, double seconds_waited);

  // In place of `complete`: waits for what is in flight, and discards it.
  void abandon();

  // The round stands, whatever rank is lost now.
  void commit();

  // In place of `commit`: puts this rank's own gradients back, and forgets all that was agreed with
  // the other ranks.
  void undo();

  // These call into Python, which may raise.
  void run_after_round();
  void notify(ModuleCallbacks::Event event);

  // Buckets that are packed later carry zeros.
  void clear_gradients();

  // The group's notes on this wrapper.
  std::shared_ptr<autograd::OutputHooks> output_hooks;
  Participation part;
  uint64_t last_event = 0;        // Orders the wrappers of a round by when backward left them.
  bool has_run_backward = false;  // On some rank, since the group's newest wrapper came.

  // What this rank adds to the wrapper's part of every ledger, and the OR of all ranks' in the
  // last.
  Section::Payload payload = {}, merged_payload = {};

 private:
  using Clock = std::chrono::steady_clock;

  ControlChannel& channel() { return transport_.channel(); }
  void adopt(Roster roster);
  void rebuild();
  void replan_for_roster();
  void sync_new_values();
  std::vector<size_t> sync(std::vector<ValueSync::Item> items);
  void end_round(bool aborted);

  const Options options_;
  ProcessCallbacks& process_;
  Transport& transport_;
  SlotTable slot_table_;
  Streams streams_;
  NonfiniteFlags nonfinite_;
  MemoryCheck memory_;
  Originals originals_;

  std::vector<c10::Device> devices_;
  bool ordered_ = false;
  bool on_device_ = false;
  std::optional<ValueSync> buffers_;  // Made before the ledger, which can still report a failure.
  bool owes_buffers_ = false;         // The last round was not final on all ranks.

  std::optional<Clock::time_point> began_, backward_ended_;
  RoundRecord record_;
  std::optional<RoundRecord> uncommitted_;

  // For when the round is over.
  bool roster_changed_ = false;
  std::vector<std::string> warnings_;
  std::function<void()> after_round_;

  Observers observers_;
  const EngineContext context_;
  InnerSlices slices_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace bucketred
