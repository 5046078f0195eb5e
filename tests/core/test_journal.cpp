// What one rank can tell of all: the journal, its breakdown, the waits and the re-plans.
#include "core/names.h"
#include "core/replans.h"
#include "diagnostics/journal.h"
#include "diagnostics/waits.h"
#include "support.h"

namespace bucketred::testing {
namespace {

using Observations = std::vector<Journal::Observation>;

constexpr Journal::Observation kOnce{true, false, false, 1}, kTwice{true, false, false, 2};
constexpr Journal::Observation kLacked{false, true, false, 0}, kFrozen{};

// A journal, and the ledgers that a reducer would show it.
class Diarist {
 public:
  Diarist(size_t count, ControlChannel& channel) : channel_(channel) {
    journal.adopt(parameters(count));
  }

  // Returns the warnings.
  std::vector<std::string> run(int rounds, const Observations& seen, bool is_final = true) {
    std::vector<std::string> warnings;
    for (; rounds > 0; --rounds) {
      const size_t size = seen.size();
      Ledger ledger({&size, 1});
      journal.report(seen, ledger.section(0));
      ledger.exchange(channel_);
      journal.review(ledger.section(0), is_final, ++round, channel_);
      if (const auto warning = journal.take_warning()) warnings.push_back(*warning);
    }
    return warnings;
  }

  Journal journal;
  int64_t round = 0;

 private:
  ControlChannel& channel_;
};

TEST(many_names_are_folded_and_then_cut_short) {
  std::vector<std::string> names = {"a.weight", "a.bias", "b"};
  CHECK_EQ(name_parameters(names), "a.weight, a.bias and b");
  names = {"head"};
  for (int layer : {0, 1, 2, 7}) {
    for (const char* last : {".weight", ".bias"}) {
      names.push_back("layers." + std::to_string(layer) + last);
    }
  }
  CHECK_EQ(name_parameters(names), "head and layers.{0-2,7}.{weight,bias}");
  names.clear();
  for (int number = 0; number < 1000; ++number) {
    names.push_back("a" + std::to_string(number) + ".b" + std::to_string(number));
  }
  CHECK_EQ(name_parameters(names), "a0.b0, a1.b1, a2.b2, a3.b3, a4.b4, a5.b5 and 994 more");
}

TEST(a_breakdown_names_the_ranks_of_each_trait_until_its_words_run_out) {
  run_ranks(66, [](ControlChannel& channel) {
    const int rank = channel.rank();
    std::vector<RankBreakdown::Row> mine(RankBreakdown::kMostWords / 2,
                                         {{false, true, rank == 65, false}, 1});
    mine.back() = {{rank == 3 || rank == 64, true, rank == 65, false}, rank};
    const RankBreakdown breakdown(mine, channel);
    const size_t last = mine.size() - 1;
    CHECK_EQ(*breakdown.ranks(breakdown.who(last, 0)), {3, 64});
    CHECK_EQ(breakdown.ranks(breakdown.who(last, 1))->size(), 66u);
    CHECK_EQ(*breakdown.ranks(breakdown.who(last - 1, 2)), {65});
    CHECK_EQ(breakdown.who(0, 2), breakdown.who(last - 1, 2));
    CHECK(!breakdown.ranks(breakdown.who(last, 2)) &&
          breakdown.ranks(breakdown.who(last, 3))->empty());
    CHECK(breakdown.most_arrivals(0) == 1 &&
          breakdown.most_arrivals(last) == RankBreakdown::kMostArrivals);
  });
}

TEST(a_steady_model_has_one_breakdown_and_endless_news_only_a_few) {
  LoneChannel channel;
  Diarist diarist(640, channel);
  Observations seen(640, kOnce);
  diarist.run(100, seen);
  CHECK_EQ(channel.merges, 100 + 1);
  channel.merges = 0;
  for (Journal::Observation& each : seen) {
    each = kTwice;
    diarist.run(1, seen);
    CHECK(diarist.round - diarist.journal.ranks_as_of() < Journal::kRoundsPerBreakdown);
  }
  CHECK(channel.merges - 640 <= Journal::kBreakdownsAtOnce + 640 / Journal::kRoundsPerBreakdown);
  diarist.run(Journal::kRoundsPerBreakdown, seen);
  CHECK_EQ(diarist.journal.ranks_as_of(), diarist.round);
  CHECK_EQ(diarist.journal.findings().size(), 1u);
}

TEST(only_final_rounds_in_which_a_parameter_is_trainable_count_against_it) {
  LoneChannel channel;
  Diarist diarist(2, channel);
  CHECK(diarist.run(Journal::kPatience - 1, {kOnce, kLacked}).empty());
  CHECK(diarist.run(100, {kOnce, kFrozen}).empty());
  CHECK(diarist.run(100, {kOnce, kLacked}, /*is_final=*/false).empty());
  CHECK_EQ(diarist.run(1, {kOnce, kLacked}).size(), 1u);
  CHECK(diarist.run(1000, {kOnce, kLacked}).empty());
}

TEST(a_parameter_that_has_come_back_from_a_gap_is_given_longer) {
  LoneChannel channel;
  Diarist diarist(1, channel);
  for (int gap : {20, 70, 200}) {
    CHECK(diarist.run(gap, {kLacked}).empty());
    diarist.run(1, {kOnce});
  }
  CHECK_EQ(diarist.run(800, {kLacked}).size(), 1u);
}

TEST(experts_that_fall_idle_one_by_one_share_a_few_warnings) {
  LoneChannel channel;
  Diarist diarist(200, channel);
  Observations seen(200, kOnce);
  size_t warnings = 0;
  for (Journal::Observation& each : seen) {
    each = kLacked;
    warnings += diarist.run(2, seen).size();
  }
  CHECK_EQ(warnings, 4u);
}

TEST(ranks_that_start_over_agree_on_a_streak_whatever_each_saw_before) {
  run_ranks(2, [](ControlChannel& channel) {
    LoneChannel alone;
    Diarist before(1, alone), diarist(1, channel);
    before.run(10 * channel.rank(), {kLacked});
    diarist.journal = before.journal;
    diarist.journal.start_over();
    diarist.journal.adopt(parameters(1));
    CHECK(diarist.run(Journal::kPatience - 1, {kLacked}).empty());
    CHECK_EQ(diarist.run(1, {kLacked}).size(), 1u);
  });
}

TEST(the_slowest_rank_is_the_one_that_has_waited_least_of_late) {
  run_ranks(3, [](ControlChannel& channel) {
    Waits waits;
    int64_t round = 0, comparisons = 0;
    const auto run = [&](int rounds, int slowest, double lag) {
      for (; rounds > 0; --rounds) {
        const size_t size = 0;
        Ledger ledger({&size, 1});
        waits.report(ledger.section(0));
        comparisons += ledger.section(0).has(Section::Flag::timed);
        waits.review(ledger.section(0), channel.rank() == slowest ? 0 : lag, false, ++round,
                     channel);
      }
      return *waits.comparison().slowest_rank();
    };
    CHECK_EQ(run(1, 0, 100), 0);
    CHECK_EQ(run(4, 2, 0.5), 2);
    CHECK_EQ(waits.comparison().seconds, {0.5, 0.5, 0});
    CHECK(waits.comparison().first_round == 2 && waits.comparison().last_round == 5);
    CHECK_EQ(run(635, 2, 0.5), 2);
    CHECK_EQ(run(Waits::kLongestSpan, 1, 0.001), 1);
    CHECK(comparisons < 30);
  });
}

TEST(the_history_of_replans_and_the_names_in_it_are_bounded) {
  Replans replans;
  for (int round = 1; round <= 40; ++round) {
    replans.set_round(round);
    replans.add(compare_rosters({}, parameters(300)));
  }
  const Replan& last = replans.recent().back();
  CHECK(replans.recent().size() == Replans::kRecent && last.number == 40 && last.round == 40);
  CHECK(last.causes[0].count == 300 && last.causes[0].names.size() == PlanCause::kMostNames);
}

}  // namespace
}  // namespace bucketred::testing
