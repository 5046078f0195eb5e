#pragma once

#include "core/forecast.h"
#include "core/planner.h"
#include "reducer/engine.h"
#include "replicate/hook_buckets.h"

namespace bucketred {

// Every rank gets every mean whole, in `.grad`: buckets by plan, and then settling.
class ReplicateEngine final : public Engine {
 public:
  ReplicateEngine(const Bucket::Context& context, Counts& counts, Replans& replans)
      : context_(context), inventory_(context.inventory), counts_(counts), replans_(replans) {}

  void note_roster() override { hook_buckets_.invalidate(); }
  void plan_afresh() override;
  void describe(Stats& stats) const override;
  void close() override;
  std::vector<int64_t> habits() override;
  void resume(std::vector<int64_t> habits) override;

  void arrive_locally(Slot& slot) override;
  void begin_round() override { forecast_->begin_round(); }
  void arrive(Slot& slot, bool nested) override;

  void survey(const autograd::Task& outermost) override;
  bool pack_ready(const Slot& arrived) override;
  bool launch_packed() override;
  bool has_tried_plan() const override { return has_tried_plan_; }
  void launch_all() override;
  void launch_all_frugally() override;

  void end_backward() override { has_backward_ended_ = true; }
  void report(Section section) override;
  Delivery delivery(const Slot& slot) const override;
  void review(const Section& section) override;
  void hand_back(const Section& section) override;
  void settle(const Section& section) override;
  void settle_new_roster() override;
  void abandon() override;
  void end_round() override;

  void run_hook(Owner& owner) override { hook_buckets_.run(owner); }
  void clear_gradients() override { hook_buckets_.discard(); }
  void break_off() override { buckets_.clear(); }

 private:
  size_t size() const { return inventory_.roster().parameters.size(); }
  void adopt_plan();
  void launch_next();
  void check_gradients();
  void mark_gradients(Section section) const;
  void reduce_leftovers(const Section& section);

  const Bucket::Context& context_;
  const Inventory& inventory_;
  Counts& counts_;  // Of the round.
  Replans& replans_;

  std::optional<Planner> planner_;
  std::optional<Forecast> forecast_;
  std::vector<Bucket> buckets_;
  HookBuckets hook_buckets_{context_};
  int64_t plans_ = 0;
  bool has_tried_plan_ = false;

  size_t launched_ = 0;
  bool has_backward_ended_ = false;
};

}  // namespace bucketred
