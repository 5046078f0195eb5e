#include "core/access_order.h"
#include "core/negotiation.h"
#include "support.h"

namespace bucketred::testing {
namespace {

using Units = std::vector<size_t>;
using Barrier = Negotiation::Barrier;

void step(AccessOrder& order, const Units& forward, const Units& backward = {}) {
  for (size_t unit : forward) order.note({unit, false});
  for (size_t unit : backward) order.note({unit, true});
  order.note_end();
}

Units foreseen(const AccessOrder& order) {
  Units units;
  AccessOrder::Cursor cursor = order.now();
  while (const auto unit = order.next(cursor)) units.push_back(*unit);
  return units;
}

TEST(a_step_that_was_seen_once_is_foreseen_to_its_end_and_no_further) {
  AccessOrder order(3);
  CHECK(foreseen(order).empty());
  step(order, {0, 1, 2}, {2, 1, 0});
  CHECK(foreseen(order) == Units({0, 1, 2, 2, 1, 0}));
  order.note({0, false});
  order.note({1, false});
  CHECK(foreseen(order) == Units({2, 2, 1, 0}));
}

TEST(nothing_is_foreseen_behind_a_router_until_it_repeats_itself) {
  AccessOrder order(4);
  step(order, {0, 1, 3});
  step(order, {0, 2, 3});
  CHECK(foreseen(order) == Units({0}));
  step(order, {0, 2, 3});
  CHECK(foreseen(order) == Units({0, 2, 3}));
}

TEST(a_negotiation_gives_all_ranks_the_union_and_the_least_barrier) {
  run_ranks(3, [](ControlChannel& channel) {
    const Barrier barriers[] = {Barrier::collective, Barrier::end_of_forward,
                                Barrier::end_of_serving};
    const int rank = channel.rank();
    Negotiation negotiation(barriers[rank], /*is_in_round=*/rank != 1, 2, 100,
                            Requests(5, false, false));
    negotiation.ask_for(40 * rank);
    if (rank == 2) negotiation.keep(1);
    negotiation.exchange(channel);
    for (size_t unit = 0; unit < 100; ++unit)
      CHECK(negotiation.is_asked_for(unit) == (unit % 40 == 0));
    CHECK(!negotiation.is_kept(0) && negotiation.is_kept(1));
    CHECK(negotiation.least() == Barrier::end_of_forward);
    CHECK(!negotiation.are_all_in_round() && negotiation.is_any_on_its_way());
  });
}

// Each rank waits at the collective of its name and size, or runs if it has none.
void check_release(std::vector<std::pair<std::string, int>> calls, std::vector<bool> released) {
  run_ranks(static_cast<int>(calls.size()), [&](ControlChannel& channel) {
    const auto& [name, ranks] = calls[channel.rank()];
    Negotiation negotiation(name.empty() ? Barrier::none : Barrier::before_foreign, true, 1, 1,
                            Requests(1, true, false));
    if (!name.empty())
      negotiation.set_rendezvous(name == "batch" ? Rendezvous::of_batch()
                                                 : Rendezvous(name, ranks));
    negotiation.exchange(channel);
    CHECK(negotiation.is_released() == released[channel.rank()]);
  });
}

TEST(a_collective_of_the_user_waits_for_a_rank_that_still_runs) {
  check_release({{"pair", 2}, {"pair", 2}, {"", 0}}, {false, false, false});
}

TEST(a_collective_that_has_all_its_ranks_goes_before_one_that_lacks_some) {
  check_release({{"pair", 2}, {"all", 3}, {"pair", 2}}, {true, false, true});
}

TEST(all_go_on_where_no_collective_has_all_its_ranks) {
  check_release({{"0 1", 2}, {"1 2", 2}, {"0 2", 2}}, {true, true, true});
}

TEST(a_batch_of_sends_goes_before_the_collective_of_a_rank_that_has_none) {
  check_release({{"batch", 0}, {"batch", 0}, {"all", 3}}, {true, true, false});
}

}  // namespace
}  // namespace bucketred::testing
