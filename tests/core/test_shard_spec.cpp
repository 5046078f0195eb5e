#include <algorithm>

#include "core/requests.h"
#include "core/shard_spec.h"
#include "support.h"

namespace bucketred::testing {
namespace {

std::vector<ShardSpec> draw_cuts(Random& random, int ranks) {
  ShardPlanner cutter(ranks);
  std::vector<ShardSpec> cuts(random.below(12));
  for (ShardSpec& cut : cuts) cut = cutter.cut(random.below(random.one_in(2) ? 3 : 9000));
  return cuts;
}

TEST(the_slices_of_a_parameter_cover_it_once_in_the_order_of_the_ranks) {
  Random random(1);
  for (int ranks = 1; ranks <= 9; ++ranks) {
    for (const ShardSpec& cut : draw_cuts(random, ranks)) {
      int64_t end = 0;
      for (int turn = 0; turn < ranks; ++turn) {
        const int rank = (cut.first + turn) % ranks;
        CHECK(cut.start(rank) == end && cut.stop(rank) >= end);
        end = cut.stop(rank);
      }
      CHECK(end == cut.numel);
    }
  }
}

TEST(small_parameters_are_shared_out_evenly) {
  ShardPlanner cutter(4);
  std::vector<int64_t> loads(4);
  for (int number = 0; number < 1000; ++number) {
    const ShardSpec cut = cutter.cut(100 + number % 7 * 150);
    for (int rank = 0; rank < 4; ++rank) loads[rank] += cut.stop(rank) - cut.start(rank);
  }
  CHECK(std::ranges::max(loads) - std::ranges::min(loads) <= 1024);
}

TEST(buckets_carry_each_element_once_to_its_owner_and_no_two_runs_overlap) {
  Random random(2);
  for (int trial = 0; trial < 300; ++trial) {
    const int ranks = 1 + static_cast<int>(random.below(5));
    const std::vector<ShardSpec> cuts = draw_cuts(random, ranks);
    const int64_t most = 16 + random.below(3000);
    std::vector<std::vector<int>> carried;
    for (const ShardSpec& cut : cuts) carried.emplace_back(cut.numel);
    for (const Shares& shares : lay_out_shares(cuts, most)) {
      CHECK(shares.share > 0 && shares.share <= most);
      std::vector<int64_t> filled(ranks);
      for (const Run& run : shares.runs) {
        CHECK(run.member < shares.members && run.offset >= filled[run.rank]);
        CHECK((filled[run.rank] = run.offset + run.numel) <= shares.share);
        const size_t member = shares.first_member + run.member;
        const ShardSpec& cut = cuts[member];
        CHECK(run.start >= cut.start(run.rank) && run.start + run.numel <= cut.stop(run.rank));
        for (int64_t at = 0; at < run.numel; ++at) ++carried[member][run.start + at];
      }
    }
    for (const auto& counts : carried) CHECK(std::ranges::count(counts, 1) == std::ssize(counts));
  }
}

TEST(a_gradient_is_due_once_no_rank_in_backward_lacks_it_or_it_is_overdue) {
  run_ranks(3, [](ControlChannel& channel) {
    const int rank = channel.rank();
    Requests requests(130, /*in_backward=*/rank < 2, /*is_careful=*/false);
    if (rank < 2) requests.offer(3, false);
    if (rank > 0) requests.offer(64, false);
    if (rank == 0) requests.offer(129, true);
    requests.exchange(channel);
    CHECK(requests.due() == (std::vector<size_t>{3, 129}));
    CHECK(requests.any_in_backward() && !requests.any_careful());
  });
}

TEST(an_allowance_lapses_later_each_time_that_it_is_needed) {
  Allowance allowance;
  int last = 0;
  for (int time = 0; time < 3; ++time) {
    allowance.widen();
    allowance.widen();
    CHECK(allowance.factor() == 4);
    int rounds = 0;
    for (; allowance.factor() > 1; ++rounds) allowance.end_round();
    CHECK(rounds > last);
    last = rounds;
  }
}

}  // namespace
}  // namespace bucketred::testing
