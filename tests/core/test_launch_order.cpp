#include <algorithm>

#include "core/launch_order.h"
#include "support.h"

namespace bucketred::testing {
namespace {

using Ids = std::vector<WrapperId>;

LaunchOrder schedule_of(size_t wrappers) {
  LaunchOrder launch_order;
  for (WrapperId id : first(wrappers)) launch_order.add(id);
  return launch_order;
}

bool starts_with(const Ids& whole, const Ids& start) {
  return std::ranges::mismatch(start, whole).in1 == start.end();
}

Ids sorted(Ids ids) {
  std::ranges::sort(ids);
  return ids;
}

TEST(wrappers_launch_as_predicted_even_when_the_prediction_was_wrong) {
  LaunchOrder launch_order = schedule_of(3);
  CHECK_EQ(launch_order.predicted(), {0, 1, 2});
  CHECK_EQ(launch_order.resolve({2, 0}), {0, 2});
  CHECK_EQ(launch_order.predicted(), {2, 0, 1});
  CHECK_EQ(launch_order.resolve({2, 0}), {2, 0});
}

TEST(the_schedule_learns_a_cycle_of_rounds) {
  const std::vector<std::vector<Ids>> cycles = {
      {{0}, {1}}, {{0}, {1}, {2}}, {{1}, {1}, {0, 1}}, {{2, 1}, {1, 2}}, {{0}, {0}, {1}, {1}}};
  for (const std::vector<Ids>& cycle : cycles) {
    LaunchOrder launch_order = schedule_of(3);
    for (size_t round = 0; round < 40; ++round) {
      const Ids& touched = cycle[round % cycle.size()];
      if (round >= 3 * cycle.size()) CHECK(starts_with(launch_order.predicted(), touched));
      launch_order.resolve(touched);
    }
  }
}

TEST(a_removed_wrapper_is_never_predicted_again) {
  LaunchOrder launch_order = schedule_of(2);
  for (WrapperId round = 0; round < 10; ++round) launch_order.resolve({round % 2});
  launch_order.remove(0);
  for (int round = 0; round < 4; ++round) {
    CHECK_EQ(launch_order.predicted(), {1});
    CHECK_EQ(launch_order.resolve({1}), {1});
  }
}

TEST(what_any_rank_launched_early_is_a_prefix_of_the_final_order) {
  Random random(5);
  LaunchOrder launch_order = schedule_of(5);
  Ids alive = first(5);
  for (WrapperId round = 0; round < 3000; ++round) {
    if (round % 1000 == 999) {
      const WrapperId gone = alive[random.below(alive.size())];
      launch_order.remove(gone);
      std::erase(alive, gone);
      launch_order.add(round);
      alive.push_back(round);
    }
    CHECK_EQ(sorted(launch_order.predicted()), alive);

    Ids touched;
    std::vector<Ids> launched(3);
    for (Ids& early : launched) {
      bool held_up = false;
      for (WrapperId id : launch_order.predicted()) {
        const bool touches = random.one_in(2);
        held_up |= !touches;
        if (!held_up) early.push_back(id);
        if (touches && std::ranges::count(touched, id) == 0) touched.push_back(id);
      }
    }
    random.shuffle(touched);
    const Ids order = launch_order.resolve(touched);
    CHECK_EQ(sorted(order), sorted(touched));
    for (const Ids& early : launched) CHECK(starts_with(order, early));
  }
}

}  // namespace
}  // namespace bucketred::testing
