#pragma once

#include "reducer/engine.h"
#include "shard/courier.h"

namespace bucketred {

// Each rank gets its slice of every mean, as in ZeRO. For gradients, the stages differ in one
// thing. At stage 1 a backward may stay local and leave whole gradients, and at stages 2 and 3
// every backward is a round.
class ShardEngine final : public Engine {
 public:
  ShardEngine(const Bucket::Context& context, Courier& courier, Counts& counts,
              std::vector<std::string>& warnings);
  ~ShardEngine() override;

  const ParamGroup& param_group() const { return param_group_; }

  void plan_afresh() override;
  void describe(Stats& stats) const override;
  void close() override;
  bool needs_round() const override;

  bool reduces_always() const override { return context_.options.stage > 1; }
  void arrive_locally(Slot& slot) override;
  void begin_round() override;
  void arrive(Slot& slot, bool nested) override;

  void hand_in() override;
  void report(Section section) override;
  Delivery delivery(const Slot& slot) const override;
  double seconds_held_up() const override { return param_group_.seconds_held_up; }
  void review(const Section& section) override;
  void settle_new_roster() override;
  void end_round() override;

  void clear_gradients() override;

 private:
  void cut_parameters();
  void take(Slot& slot);

  const Bucket::Context& context_;
  const Inventory& inventory_;
  Courier& courier_;
  Counts& counts_;  // Of the round.
  std::vector<std::string>& warnings_;

  ParamGroup param_group_;
  std::vector<bool> is_taken_;  // By Index, in this round.
  bool is_cut_ = false;         // For the roster that `plan_afresh` is about to be told of.
  bool has_warned_of_neighbour_ = false;
  bool has_warned_ = false;
  int64_t plans_ = 0, last_buckets_ = 0, last_bytes_ = 0;
};

}  // namespace bucketred
