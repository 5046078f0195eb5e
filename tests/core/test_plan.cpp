#include <algorithm>
#include <utility>

#include "core/planner.h"
#include "support.h"

namespace bucketred::testing {
namespace {

using Mark = Section::Mark;

// Each of `parameters(count)` is this large.
constexpr int64_t kBytes = 16;

TEST(members_start_on_aligned_offsets_with_the_least_padding) {
  std::vector<RosterEntry> all = parameters(4);
  all[0].shape = {5};
  all[1].shape = {};
  all[2].shape = {0};
  const Plan plan = make_plan(all, first(4), {}, {1000});
  CHECK(plan.buckets.at(0).members ==
        std::vector<Member>{{0, 0, 5}, {1, 8, 1}, {2, 12, 0}, {3, 12, 4}});
  CHECK_EQ(plan.buckets[0].numel, 16);
}

TEST(a_bucket_closes_at_its_cap_and_the_last_cap_repeats) {
  const Plan plan = make_plan(parameters(8), first(8), {}, {kBytes, 2 * kBytes + 1});
  CHECK_EQ(members_of(plan), {{0}, {1, 2, 3}, {4, 5, 6}, {7}});
}

TEST(a_parameter_larger_than_the_cap_is_not_split) {
  const Plan plan = make_plan(parameters(2, int64_t{1} << 33), first(2), {}, {0});
  CHECK_EQ(members_of(plan), {{0}, {1}});
  CHECK_EQ(plan.buckets[1].numel, int64_t{1} << 33);
}

TEST(types_and_devices_get_their_own_buckets_in_order_of_last_member) {
  std::vector<RosterEntry> all = parameters(6);
  all[1].wire_type = all[4].wire_type = 5;
  all[2].device = "cuda";
  all[3].device_slot = 1;
  CHECK_EQ(members_of(make_plan(all, first(6), {}, {1000})), {{2}, {3}, {1, 4}, {0, 5}});
}

TEST(late_parameters_follow_in_buckets_of_their_own) {
  const Plan plan = make_plan(parameters(5), Indices{4, 1}, Indices{3, 0}, {1000});
  CHECK_EQ(members_of(plan), {{4, 1}, {3, 0}});
  CHECK(!plan.buckets[0].at_end && plan.buckets[1].at_end);
  CHECK_EQ(plan.bucket_of, {1, 0, Plan::kOutside, 1, 0});
  CHECK(make_plan({}, {}, {}, {1000}).buckets.empty());
}

TEST(any_plan_holds_each_chosen_parameter_once_aligned_and_within_the_cap) {
  Random random(2);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<RosterEntry> all = parameters(random.below(40));
    for (RosterEntry& each : all) {
      each.shape = {random.below(7), random.below(9)};
      each.wire_type = random.below(4);
      each.wire_bytes = 2 << each.wire_type;
      each.device_slot = random.one_in(5);
    }
    Indices order = first(all.size()), early, late;
    random.shuffle(order);
    for (Index index : order) {
      if (!random.one_in(6)) (random.one_in(4) ? late : early).push_back(index);
    }
    const int64_t cap = 1 + random.below(600);
    const Plan plan = make_plan(all, early, late, {cap});

    std::vector<int32_t> found(all.size(), Plan::kOutside);
    size_t count = 0;
    for (int32_t number = 0; number < std::ssize(plan.buckets); ++number) {
      const BucketPlan& bucket = plan.buckets[number];
      const RosterEntry& head = all[bucket.members.at(0).index];
      int64_t end = 0;
      for (const Member& member : bucket.members) {
        const RosterEntry& each = all[member.index];
        CHECK(each.wire_type == head.wire_type && each.device_slot == head.device_slot);
        CHECK(member.offset * each.wire_bytes % kAlignment == 0);
        CHECK(member.offset >= end && (member.offset - end) * each.wire_bytes < kAlignment);
        CHECK(end * each.wire_bytes < cap);
        CHECK(member.numel == each.numel());
        CHECK(&bucket.members.at(plan.member_of[member.index]) == &member);
        CHECK_EQ(std::ranges::count(bucket.at_end ? late : early, member.index), 1);
        CHECK_EQ(std::exchange(found[member.index], number), Plan::kOutside);
        end = member.offset + member.numel;
        ++count;
      }
      CHECK_EQ(bucket.numel, end);
    }
    CHECK_EQ(count, early.size() + late.size());
    CHECK_EQ(plan.bucket_of, found);
    CHECK(std::ranges::is_sorted(plan.buckets, {}, &BucketPlan::at_end));
  }
}

struct Backward {
  Indices arrivals = {};
  Indices late = {};
  bool disordered = false;
};

// A planner with one parameter to a bucket, and the ledgers that a reducer would show it.
class Trainer {
 public:
  explicit Trainer(std::vector<RosterEntry> all) : planner_(std::move(all), {kBytes}) {}
  explicit Trainer(size_t count) : Trainer(parameters(count)) {}

  // Returns how many of these rounds changed the plan.
  int run(int rounds, const Backward& backward, ControlChannel* group = nullptr) {
    ControlChannel& channel = group ? *group : alone;
    int plans = 0;
    for (; rounds > 0; --rounds) {
      const size_t size = planner_.plan().bucket_of.size();
      Ledger ledger({&size, 1});
      Section section = ledger.section(0);
      for (Index index : backward.arrivals) {
        section.set(is_outside(index) ? Mark::dense : Mark::packed, index);
      }
      for (Index index : backward.late) section.set(Mark::dense, index);
      section.set(Section::Flag::disordered, backward.disordered);
      if (group) ledger.exchange(channel);
      const Plan before = planner_.plan();
      const bool changed = planner_.review(section, backward.arrivals, channel);
      CHECK_EQ(changed, planner_.plan() != before);
      plans += changed;
    }
    return plans;
  }

  Indices order() const {
    Indices all;
    for (const BucketPlan& bucket : planner_.plan().buckets) all.push_back(bucket.members[0].index);
    return all;
  }

  bool is_outside(Index index) const { return planner_.plan().bucket_of[index] == Plan::kOutside; }

  bool is_at_end(Index index) const {
    return planner_.plan().buckets.at(planner_.plan().bucket_of[index]).at_end;
  }

  LoneChannel alone;

 private:
  Planner planner_;
};

TEST(the_first_plan_reverses_registration_and_omits_frozen_lazy_and_unbucketed_parameters) {
  std::vector<RosterEntry> all = parameters(6);
  all[1].trainable = false;
  all[2].lazy = true;
  all[4].unbucketed = true;
  CHECK_EQ(Trainer(all).order(), {5, 3, 0});
}

TEST(the_plan_takes_the_order_of_the_first_round_and_then_rests) {
  Trainer trainer(4);
  CHECK_EQ(trainer.run(1, {{1, 3, 0, 2}}), 1);
  CHECK_EQ(trainer.order(), {1, 3, 0, 2});
  trainer.alone.merges = 0;
  CHECK_EQ(trainer.run(600, {{1, 3, 0, 2}}), 0);
  CHECK_EQ(trainer.alone.merges, 0);
}

TEST(a_first_guess_that_was_right_is_kept) { CHECK_EQ(Trainer(3).run(50, {{2, 1, 0}}), 0); }

TEST(a_round_without_arrivals_does_not_count_as_seeing_the_order) {
  Trainer trainer(3);
  CHECK_EQ(trainer.run(1, {}), 0);
  trainer.run(4, {{0, 1, 2}});
  CHECK_EQ(trainer.order(), {0, 1, 2});
}

TEST(a_parameter_that_did_not_arrive_stays_behind_its_old_neighbour) {
  Trainer trainer(6);
  trainer.run(1, {{0, 4, 1}});
  CHECK_EQ(trainer.order(), {5, 0, 4, 3, 2, 1});
}

TEST(all_ranks_take_the_order_of_the_lowest_rank_that_saw_most) {
  const std::vector<Indices> arrivals = {{3}, {}, {1, 0, 3, 2}, {2, 0, 1, 3}};
  run_ranks(4, [&](ControlChannel& channel) {
    Trainer trainer(4);
    trainer.run(1, {arrivals[channel.rank()]}, &channel);
    CHECK_EQ(trainer.order(), arrivals[2]);
  });
}

TEST(a_parameter_that_stays_unused_leaves_the_plan) {
  Trainer trainer(3);
  trainer.run(4, {{2, 0}});
  CHECK(!trainer.is_outside(1));
  CHECK_EQ(trainer.run(12, {{2, 0}}), 1);
  CHECK_EQ(trainer.order(), {2, 0});
}

TEST(a_parameter_that_any_rank_uses_stays_in_the_plan) {
  run_ranks(3, [](ControlChannel& channel) {
    Trainer trainer(2);
    CHECK_EQ(trainer.run(30, {channel.rank() == 2 ? Indices{1, 0} : Indices{1}}, &channel), 0);
  });
}

TEST(a_dormant_parameter_returns_on_its_second_use_where_it_arrives) {
  Trainer trainer(3);
  trainer.run(30, {{2, 0}});
  CHECK_EQ(trainer.run(1, {{1, 2, 0}}), 0);
  CHECK_EQ(trainer.run(1, {{1, 2, 0}}), 1);
  CHECK_EQ(trainer.order(), {1, 2, 0});
  CHECK_EQ(trainer.run(50, {{1, 2, 0}}), 0);
  CHECK(!trainer.is_at_end(1));
}

TEST(a_parameter_that_woke_must_idle_twice_as_long_to_leave_again) {
  Trainer trainer(2);
  for (int patience : {8, 16, 32, 64}) {
    trainer.run(300, {{1, 0}});
    trainer.run(patience - 1, {{1}});
    CHECK(!trainer.is_outside(0));
    trainer.run(1, {{1}});
    CHECK(trainer.is_outside(0));
  }
}

TEST(an_unfrozen_parameter_enters_the_plan_but_one_set_aside_never_does) {
  std::vector<RosterEntry> all = parameters(3);
  all[0].trainable = false;
  all[1].unbucketed = true;
  Trainer trainer(all);
  trainer.run(20, {{2, 1, 0}});
  CHECK_EQ(trainer.order(), {2, 0});
}

TEST(a_habitually_late_parameter_goes_to_the_end_and_stays) {
  Trainer trainer(3);
  CHECK_EQ(trainer.run(6, {{2, 1, 0}, {2}}), 1);
  CHECK_EQ(trainer.order(), {1, 0, 2});
  CHECK(trainer.is_at_end(2) && !trainer.is_at_end(0));
  CHECK_EQ(trainer.run(600, {{2, 1, 0}}), 0);
}

TEST(a_parameter_that_is_seldom_late_keeps_its_place) {
  Trainer trainer(3);
  for (int cycle = 0; cycle < 20; ++cycle) {
    CHECK_EQ(trainer.run(1, {{2, 1, 0}, {2}}) + trainer.run(19, {{2, 1, 0}}), 0);
  }
}

TEST(only_lasting_disorder_changes_the_order) {
  Trainer trainer(3);
  for (int cycle = 0; cycle < 20; ++cycle) {
    CHECK_EQ(trainer.run(1, {{2, 1, 0}}) + trainer.run(3, {{0, 1, 2}, {}, true}), 0);
  }
  CHECK_EQ(trainer.run(10, {{0, 1, 2}, {}, true}), 1);
  CHECK_EQ(trainer.order(), {0, 1, 2});
}

TEST(periodic_use_of_a_parameter_does_not_make_the_plan_flap) {
  for (int busy : {1, 2, 20}) {
    for (int idle : {7, 8, 9, 15, 17, 33, 100}) {
      Trainer trainer(2);
      std::vector<int> plans(2);
      for (int round = 0; round < 3000; round += busy + idle) {
        plans[round / 1500] += trainer.run(busy, {{1, 0}}) + trainer.run(idle, {{1}});
      }
      CHECK(plans[0] + plans[1] <= 10);
      CHECK_EQ(plans[1], 0);
    }
  }
}

TEST(an_adversary_that_contradicts_every_plan_gets_few_of_them) {
  Trainer trainer(12);
  Random random(3);
  int plans = 0;
  for (int round = 0; round < 4096; ++round) {
    Backward backward{.disordered = true};
    for (Index index : first(12)) {
      if (index >= 4 && !trainer.is_outside(index)) continue;
      backward.arrivals.push_back(index);
      if (index == 0) backward.late.push_back(index);
    }
    random.shuffle(backward.arrivals);
    plans += trainer.run(1, backward);
  }
  // The pause doubles eight times, and then holds at 256 rounds.
  CHECK(plans <= 8 + 4096 / 256);
}

}  // namespace
}  // namespace bucketred::testing
