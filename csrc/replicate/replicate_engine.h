#pragma once

#include "core/forecast.h"
#include "core/planner.h"
#include "reducer/engine.h"
#include "replicate/hook_buckets.h"

namespace bucketred {

// Gives every rank every mean whole, in `.grad`: planned buckets during backward, and then a settle
// for what they have missed. It is called under the group's lock.
class ReplicateEngine final : public Engine {
 public:
  // `comm_hook` is called only if the wrapper's route says so.
  ReplicateEngine(const EngineContext& context, CommHook comm_hook)
      : context_(context), slot_table_(context.slot_table), comm_hook_(std::move(comm_hook)) {}

  // What the planner and the forecast have learned, for a checkpoint. See Archive.
  std::vector<int64_t> save_history();

  // Collective. It does nothing unless every rank's numbers fit.
  void load_history(std::vector<int64_t> history);

  void rebuild() override;
  void begin_round() override { forecast_->begin_round(); }
  bool on_gradient(Slot& slot, const Arrival& arrival) override;
  bool launch(Launch which) override;
  void report(Section section) override;
  void review(const Section& section) override;
  void hand_back(const Section& section) override;
  void settle(const Section& section) override;
  void end_round() override;
  void release(Release what) override;

 private:
  size_t size() const { return slot_table_.roster().parameters.size(); }
  void adopt_plan(const PlanCauses& causes = {});
  void count_buckets();
  bool pack_ready(const Slot& arrived);
  void check_gradients();
  void mark_gradients(Section section) const;
  void reduce_leftovers(const Section& section);  // In settle.cpp.

  const EngineContext& context_;
  const SlotTable& slot_table_;
  const CommHook comm_hook_;

  std::optional<Planner> planner_;
  std::optional<Forecast> forecast_;
  std::vector<Bucket> buckets_;
  HookBuckets hook_buckets_{context_};

  // In this round.
  bool is_guessing_ = false;
  size_t launched_ = 0;
};

}  // namespace bucketred
