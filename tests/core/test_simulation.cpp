// 1,024 ranks go through rounds as the reducer does, with integers for gradients. Each has its own
// planners, forecasts and schedule, and learns of the others only through collectives.
#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "core/forecast.h"
#include "core/launch_order.h"
#include "core/planner.h"
#include "support.h"

namespace bucketred::testing {
namespace {

using Flag = Section::Flag;
using Mark = Section::Mark;
using Values = std::vector<int64_t>;

constexpr int kRanks = 1024, kRounds = 32;
constexpr size_t kWrappers = 2, kParameters = 16;

std::vector<Descriptor> describe_module() {
  std::vector<Descriptor> module;
  for (Index index : first(kParameters)) {
    module.push_back(parameter("layers." + std::to_string(index), {1 + index % 5}));
    if (index % 7 == 6) module.back().wire_type = 5;
  }
  return module;
}

struct Arrival {
  WrapperId wrapper;
  Index index;
  bool nested;
  int64_t value;  // Element i of the gradient is (i + 1) * value.
};

// One rank's backward in one round.
std::vector<Arrival> backward_of(int round, int rank) {
  Random random(round * kRanks + rank);
  std::vector<Arrival> arrivals;
  for (WrapperId wrapper : {1, 0}) {
    // Wrapper 0 sits out every third round, and a few ranks miss a wrapper that the others reach.
    if ((wrapper == 0 && round % 3 == 2) || (round % 2 == 1 && random.one_in(50))) continue;
    const size_t start = arrivals.size();
    for (Index index : first(kParameters)) {
      const auto add = [&](uint32_t count, bool nested) {
        while (count-- > 0) arrivals.push_back({wrapper, index, nested, 1 + random.below(1000)});
      };
      switch (index) {
        case 2:  // Checkpointed, and called twice.
          add(2, true);
          break;
        case 4:  // Called once for each image.
          add(random.below(4), true);
          break;
        case 5:  // An expert that often no rank routes to.
          add(random.one_in(kRanks), false);
          break;
        case 8:  // Unused for long enough to leave the plan.
          add(round >= 18 && random.one_in(2), false);
          break;
        case 9:  // Never used.
          break;
        default:
          add(1, false);
      }
    }
    std::swap(arrivals[start + random.below(4)], arrivals[start + random.below(4)]);
    if (random.one_in(200)) arrivals.push_back({wrapper, random.below(2), true, 7});
  }
  if (round == 12) random.shuffle(arrivals);
  return arrivals;
}

// Pairs each rank's n-th launch with every other's, as a communicator does, and also sees that all
// ranks hold the same plans. All threads touch it.
class Network {
 public:
  void launch(size_t ticket, const Values& label, const Values& values) {
    const std::lock_guard lock(mutex_);
    if (ticket == sums_.size()) sums_.push_back({label, Values(values.size())});
    Sum& sum = sums_[ticket];
    CHECK_EQ(label, sum.label);
    CHECK_EQ(values.size(), sum.values.size());
    for (size_t i = 0; i < values.size(); ++i) sum.values[i] += values[i];
    ++sum.ranks;
  }

  Values result(size_t ticket) {
    const std::lock_guard lock(mutex_);
    CHECK_EQ(sums_[ticket].ranks, kRanks);
    return sums_[ticket].values;
  }

  void compare(int round, WrapperId id, const Plan& plan) {
    const std::lock_guard lock(mutex_);
    CHECK(plans.try_emplace({round, id}, plan).first->second == plan);
  }

  std::map<std::pair<int, WrapperId>, Plan> plans;
  std::atomic<int> early_launches = 0, late_arrivals = 0, absences = 0;

 private:
  struct Sum {
    Values label;
    Values values;
    int ranks = 0;
  };

  std::mutex mutex_;
  std::vector<Sum> sums_;
};

class Rank {
 public:
  Rank(ControlChannel& channel, Network& network) : channel_(channel), network_(network) {
    roster_ =
        make_roster(all_gather_bytes(channel, {"a test"}, encode(describe_module()))).parameters;
    for (WrapperId id : first(kWrappers)) {
      const Planner planner(roster_, {16, 48});
      wrappers_.push_back({planner, Forecast(planner.plan()), {}});
      schedule_.add(id);
    }
  }

  // `expected` has the sum of all ranks' values by wrapper and parameter, and 0 where none has one.
  void run_round(int round, const std::vector<Values>& expected) {
    for (Wrapper& wrapper : wrappers_) {
      wrapper.forecast.begin_round();
      wrapper.round = {};
      wrapper.round.packed.resize(wrapper.planner.plan().buckets.size());
    }
    run_backward(backward_of(round, channel_.rank()));

    Ledger ledger(std::vector<size_t>(kWrappers, kParameters));
    for (WrapperId id : first(kWrappers)) report(wrappers_[id], ledger.section(id));
    ledger.exchange(channel_);
    std::vector<WrapperId> touched = first(kWrappers);
    std::erase_if(touched, [&](WrapperId id) { return !ledger.section(id).has(Flag::touched); });
    std::ranges::stable_sort(touched, {},
                             [&](WrapperId id) { return ledger.section(id).finish_order(); });
    const std::vector<WrapperId> order = schedule_.resolve(touched);
    for (WrapperId id : order) {
      network_.absences += !wrappers_[id].round.turn;
      launch_packed(id);
    }
    for (WrapperId id : order) launch_residuals(id, ledger.section(id));
    channel_.raw_or({});  // Now every sum is complete.

    for (WrapperId id : order) {
      Wrapper& wrapper = wrappers_[id];
      check_sums(wrapper, ledger.section(id), expected[id]);
      wrapper.forecast.learn();
      if (wrapper.planner.review(ledger.section(id), wrapper.forecast.last_arrivals(), channel_)) {
        wrapper.forecast.adopt(wrapper.planner.plan());
      }
    }
    for (WrapperId id : first(kWrappers)) {
      if (std::ranges::count(order, id) == 0) CHECK_EQ(expected[id], Values(kParameters));
      network_.compare(round, id, wrappers_[id].planner.plan());
    }
  }

 private:
  struct Round {
    std::optional<size_t> turn;  // Set once backward has reached the wrapper.
    Values waiting = Values(kParameters), taken = Values(kParameters);
    std::vector<bool> packed;
    std::vector<size_t> tickets;  // Of its buckets, and then of its residuals.
  };

  struct Wrapper {
    Planner planner;
    Forecast forecast;
    Round round;
  };

  void run_backward(const std::vector<Arrival>& arrivals) {
    size_t turns = 0;
    for (const Arrival& arrival : arrivals) {
      Wrapper& wrapper = wrappers_[arrival.wrapper];
      network_.late_arrivals += wrapper.round.taken[arrival.index] != 0;
      wrapper.round.waiting[arrival.index] += arrival.value;
      wrapper.forecast.arrive(arrival.index, arrival.nested);
      if (!wrapper.round.turn) {
        wrapper.round.turn = turns++;
        wrapper.forecast.start_guessing([&](Index index) {
          const bool listed = std::ranges::any_of(arrivals, [&](const Arrival& other) {
            return other.wrapper == arrival.wrapper && other.index == index && !other.nested;
          });
          return listed ? Forecast::Expectation::direct : Forecast::Expectation::unlisted;
        });
      }
      for (int32_t number : std::exchange(wrapper.forecast.ready(), {})) pack(wrapper, number);
      const size_t before = launches_;
      for (WrapperId id : schedule_.predicted()) {
        if (!wrappers_[id].round.turn || !launch_packed(id)) break;
      }
      network_.early_launches += static_cast<int>(launches_ - before);
    }
  }

  static void pack(Wrapper& wrapper, size_t number) {
    CHECK(!wrapper.round.packed[number]);
    wrapper.round.packed[number] = true;
    for (const Member& member : wrapper.planner.plan().buckets[number].members) {
      wrapper.round.taken[member.index] = std::exchange(wrapper.round.waiting[member.index], 0);
    }
  }

  // Returns whether all of the wrapper's buckets have gone.
  bool launch_packed(WrapperId id) {
    Round& round = wrappers_[id].round;
    for (size_t number = round.tickets.size(); number < round.packed.size(); ++number) {
      if (!round.packed[number]) return false;
      const BucketPlan& bucket = wrappers_[id].planner.plan().buckets[number];
      Values memory(bucket.numel);
      for (const Member& member : bucket.members) {
        for (int64_t i = 0; i < member.numel; ++i) {
          memory[member.offset + i] = (i + 1) * round.taken[member.index];
        }
      }
      launch(id, memory);
    }
    return true;
  }

  void launch_residuals(WrapperId id, const Section& section) {
    Values memory;
    for (Index index = 0; index < kParameters; ++index) {
      if (section.has(Mark::dense, index)) memory.push_back(wrappers_[id].round.waiting[index]);
    }
    launch(id, memory);
  }

  void launch(WrapperId id, const Values& memory) {
    std::vector<size_t>& tickets = wrappers_[id].round.tickets;
    network_.launch(launches_, {id, std::ssize(tickets)}, memory);
    tickets.push_back(launches_++);
  }

  static void report(Wrapper& wrapper, Section section) {
    for (size_t number = 0; number < wrapper.round.packed.size(); ++number) {
      if (!wrapper.round.packed[number]) pack(wrapper, number);
    }
    if (!wrapper.round.turn) return;
    section.set(Flag::touched);
    section.set_finish_order(*wrapper.round.turn);
    section.set(Flag::disordered, wrapper.forecast.disordered());
    for (Index index = 0; index < kParameters; ++index) {
      if (wrapper.round.taken[index] != 0) section.set(Mark::packed, index);
      if (wrapper.round.waiting[index] != 0) section.set(Mark::dense, index);
    }
  }

  void check_sums(const Wrapper& wrapper, const Section& section, const Values& expected) {
    const Plan& plan = wrapper.planner.plan();
    std::vector<Values> sums;
    for (size_t ticket : wrapper.round.tickets) sums.push_back(network_.result(ticket));
    size_t residuals = 0;
    for (Index index = 0; index < kParameters; ++index) {
      const bool packed = section.has(Mark::packed, index), late = section.has(Mark::dense, index);
      CHECK_EQ(packed || late, expected[index] != 0);
      const int64_t residual = late ? sums.back()[residuals++] : 0;
      for (int64_t i = 0; i < roster_[index].numel(); ++i) {
        int64_t total = (i + 1) * residual;
        if (packed) {
          const int32_t number = plan.bucket_of[index];
          total += sums[number][plan.buckets[number].members[plan.member_of[index]].offset + i];
        }
        CHECK_EQ(total, (i + 1) * expected[index]);
      }
    }
  }

  ControlChannel& channel_;
  Network& network_;
  std::vector<RosterEntry> roster_;
  std::vector<Wrapper> wrappers_;
  LaunchOrder schedule_;
  size_t launches_ = 0;
};

TEST(on_1024_ranks_plans_and_launches_match_and_every_sum_is_exact) {
  std::vector expected(kRounds, std::vector(kWrappers, Values(kParameters)));
  for (int round = 0; round < kRounds; ++round) {
    for (int rank = 0; rank < kRanks; ++rank) {
      for (const Arrival& arrival : backward_of(round, rank)) {
        expected[round][arrival.wrapper][arrival.index] += arrival.value;
      }
    }
  }
  Network network;
  run_ranks(kRanks, [&](ControlChannel& channel) {
    Rank rank(channel, network);
    for (int round = 0; round < kRounds; ++round) rank.run_round(round, expected[round]);
  });

  // The run went down the paths that it was written for.
  CHECK(network.early_launches > kRanks * kRounds);
  CHECK(network.late_arrivals > 0 && network.absences > 0);
  const Plan& middle = network.plans.at({17, 1});
  const Plan& last = network.plans.at({kRounds - 1, 1});
  CHECK(middle.bucket_of[8] == Plan::kOutside && last.bucket_of[8] != Plan::kOutside);
  CHECK(last.bucket_of[9] == Plan::kOutside);
  CHECK(!last.buckets.front().at_end && last.buckets.back().at_end);
}

TEST(on_1024_ranks_a_mismatch_on_a_few_gives_all_the_same_message) {
  std::vector<std::string> messages(kRanks);
  run_ranks(kRanks, [&](ControlChannel& channel) {
    const int rank = channel.rank();
    std::vector<Descriptor> module = describe_module();
    if (rank == 7 || rank == 8 || rank == 1023) module[3].shape = {9};
    if (rank == 500) module.pop_back();
    if (rank % 3 == 0) module[0].trainable = false;
    messages[rank] = mismatch_of([&] {
                       make_roster(all_gather_bytes(channel, {"a test"}, encode(module)));
                     }).value();
    CHECK_EQ(all_gather_bytes(channel, {"a test"}, "still in step").size(), 1);
  });
  CHECK_EQ(std::ranges::count(messages, messages[0]), kRanks);
  CHECK(messages[0].starts_with("layers.3 has shape [4] on ranks 0-6, 9-1022 and "));
  CHECK(messages[0].ends_with(
      "[9] on ranks 7-8, 1023. Resize it on every rank before the next forward.\n"
      "layers.15 is a parameter on ranks 0-499, 501-1023 but not on rank 500. "
      "Add or remove it on every rank before the next forward."));
}

}  // namespace
}  // namespace bucketred::testing
