#include <algorithm>
#include <utility>

#include "core/forecast.h"
#include "support.h"

namespace bucketred::testing {
namespace {

using Expectation = Forecast::Expectation;

// Parameters in index order, `width` to a bucket.
Plan in_order(size_t count, int64_t width = 1) {
  return make_plan(parameters(count), first(count), {}, {16 * width});
}

// Plays and learns one round, written as its arrivals: 'a' is a direct one of parameter 0, and 'A'
// a nested one. Returns the script with each bucket's number at the point where it became ready.
std::string play(Forecast& forecast, const std::string& script, const std::string& frozen = "") {
  std::string story;
  const auto note_ready = [&] {
    for (int32_t number : std::exchange(forecast.ready(), {})) story += std::to_string(number);
  };
  forecast.begin_round();
  forecast.start_guessing([&](Index index) {
    const auto letter = static_cast<char>('a' + index);
    if (frozen.find(letter) != std::string::npos) return Expectation::none;
    return script.find(letter) != std::string::npos ? Expectation::direct : Expectation::unlisted;
  });
  note_ready();
  for (char letter : script) {
    const bool nested = letter < 'a';
    forecast.arrive(letter - (nested ? 'A' : 'a'), nested);
    story += letter;
    note_ready();
  }
  forecast.learn();
  return story;
}

Forecast after(const Plan& plan, const std::string& script) {
  Forecast forecast(plan);
  play(forecast, script);
  return forecast;
}

TEST(no_bucket_is_ready_until_a_rank_has_seen_a_backward) {
  Forecast forecast(in_order(3));
  CHECK_EQ(play(forecast, ""), "");
  CHECK_EQ(play(forecast, "abc"), "abc");
  CHECK(!forecast.is_final(0));
}

TEST(a_bucket_is_ready_at_the_last_direct_arrival_of_its_members) {
  Forecast forecast = after(in_order(4, 2), "abcd");
  CHECK_EQ(play(forecast, "abcd"), "ab0cd1");
  CHECK_EQ(play(forecast, "dacb"), "dac1b0");
}

TEST(nobody_waits_for_a_parameter_that_a_plain_backward_does_not_list) {
  Forecast forecast = after(in_order(4, 2), "abcd");
  CHECK_EQ(play(forecast, "bc"), "b0c1");
  CHECK_EQ(play(forecast, "cd"), "0cd1");
}

TEST(an_announced_arrival_is_awaited_however_far_backward_has_gone) {
  Forecast forecast = after(in_order(5), "abcde");
  CHECK_EQ(play(forecast, "bcdea"), "b1c2d3e4a0");
}

TEST(nested_arrivals_are_awaited_by_their_earlier_count) {
  Forecast forecast = after(in_order(3), "AAABBc");
  CHECK_EQ(play(forecast, "AAABBc"), "AAA0BB1c2");
}

TEST(a_parameter_that_arrives_both_ways_is_awaited_both_ways) {
  Forecast forecast = after(in_order(1), "AaA");
  CHECK_EQ(play(forecast, "aAA"), "aAA0");
  CHECK_EQ(play(forecast, "AAa"), "AAa0");
}

TEST(a_count_that_is_not_reached_is_given_up_once_arrivals_are_well_past) {
  Forecast forecast = after(in_order(4), "AAbcd");
  CHECK_EQ(play(forecast, "Abcd"), "Ab1c02d3");
}

TEST(a_count_that_varied_is_not_trusted_until_it_has_held_for_long) {
  Forecast forecast = after(in_order(4), "Abcd");
  CHECK_EQ(play(forecast, "AAbcd"), "A0Ab1c2d3");
  CHECK_EQ(play(forecast, "AAAbcd"), "AAAb1c02d3");
  for (int round = 0; round < 30; ++round) CHECK_EQ(play(forecast, "Abcd"), "Ab1c02d3");
  for (int round = 0; round < 70; ++round) play(forecast, "Abcd");
  CHECK_EQ(play(forecast, "Abcd"), "A0b1c2d3");
}

TEST(a_round_without_a_parameter_does_not_unsettle_its_count) {
  Forecast forecast = after(in_order(2), "AAb");
  play(forecast, "b");
  CHECK_EQ(play(forecast, "AAb"), "AA0b1");
}

TEST(a_tower_called_a_varying_number_of_times_waits_for_its_horizon) {
  Forecast forecast = after(in_order(6), "ABCABCdef");
  play(forecast, "ABCdef");
  CHECK_EQ(play(forecast, "ABCABCABCdef"), "ABCABCABCd3e0124f5");
}

TEST(a_parameter_never_seen_is_awaited_in_a_model_that_nests) {
  Forecast forecast = after(in_order(4), "Bcd");
  CHECK_EQ(play(forecast, "AABcd"), "AAB1c02d3");
}

TEST(nobody_waits_for_a_frozen_parameter) {
  Forecast forecast = after(in_order(2, 2), "AAB");
  CHECK_EQ(play(forecast, "B", "a"), "B0");
}

TEST(buckets_at_the_end_and_parameters_outside_the_plan_are_never_ready) {
  Forecast forecast = after(make_plan(parameters(3), Indices{0}, Indices{1}, {16}), "abc");
  CHECK_EQ(play(forecast, "cba"), "cba0");
  CHECK(forecast.is_final(0) && !forecast.is_final(1) && !forecast.is_final(2));
}

TEST(arrivals_before_guessing_starts_count_but_make_nothing_ready) {
  Forecast forecast = after(in_order(3), "AAbc");
  forecast.begin_round();
  CHECK(!forecast.arrive(0, true));
  CHECK(forecast.arrive(0, true));
  CHECK(!forecast.arrive(1, false));
  CHECK(forecast.ready().empty() && !forecast.is_final(0));
  forecast.start_guessing(
      [](Index index) { return index == 0 ? Expectation::unlisted : Expectation::direct; });
  CHECK_EQ(forecast.ready(), {0, 1});
  CHECK(forecast.is_final(0) && forecast.is_final(1) && !forecast.is_final(2));
}

TEST(a_round_that_was_voided_teaches_nothing) {
  Forecast forecast = after(in_order(2), "AAb");
  forecast.begin_round();
  forecast.start_guessing([](Index) { return Expectation::none; });
  forecast.arrive(0, true);
  CHECK_EQ(play(forecast, "AAb"), "AA0b1");
}

TEST(counts_survive_a_new_plan) {
  Forecast forecast = after(in_order(3), "CCbA");
  forecast.adopt(make_plan(parameters(3), Indices{2, 1, 0}, {}, {16}));
  CHECK_EQ(play(forecast, "CCbA"), "CC0b1A2");
}

TEST(parameters_are_ordered_by_their_last_arrival) {
  CHECK_EQ(after(in_order(4), "ABCBa").last_arrivals(), {2, 1, 0});
}

TEST(disorder_is_a_long_wait_for_earlier_buckets) {
  const Plan plan = in_order(16, 4);
  CHECK(!after(plan, "").disordered());
  CHECK(!after(plan, "abcdefghijklmnop").disordered());
  CHECK(!after(plan, "dcbahgfelkjiponm").disordered());
  CHECK(!after(plan, "abcedfghijklmnop").disordered());
  CHECK(!after(plan, "abop").disordered());
  CHECK(after(plan, "ponmlkjihgfedcba").disordered());
  CHECK(after(plan, "bcdefghijklmnopa").disordered());
}

TEST(any_backward_that_repeats_is_forecast_without_a_late_arrival) {
  Random random(4);
  for (int trial = 0; trial < 300; ++trial) {
    const int width = 1 + random.below(3);
    std::vector<char> letters;
    for (char index = 0; index < 9; ++index) {
      if (random.one_in(2)) letters.push_back('a' + index);
      letters.insert(letters.end(), random.below(3), 'A' + index);
    }
    random.shuffle(letters);
    const std::string script(letters.begin(), letters.end());
    Forecast forecast = after(in_order(9, width), script);
    std::vector<bool> ready(9);
    for (char event : play(forecast, script)) {
      const bool is_bucket = event <= '9';
      const int number = is_bucket ? event - '0' : (event - (event < 'a' ? 'A' : 'a')) / width;
      CHECK(!ready[number]);
      ready[number] = is_bucket;
    }
  }
}

}  // namespace
}  // namespace bucketred::testing
