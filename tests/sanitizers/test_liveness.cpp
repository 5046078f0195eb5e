#include <algorithm>

#include "check.h"
#include "liveness/lookout.h"
#include "liveness/mailbox.h"

namespace bucketred::testing::watching {

using namespace liveness;
using namespace std::chrono_literals;

constexpr uint64_t kSecret = 77;
constexpr Seconds kLongTimeout(100);

void side_by_side(int count, const std::function<void(int)>& body) {
  std::vector<std::thread> threads;
  for (int number = 0; number < count; ++number) threads.emplace_back(body, number);
  for (std::thread& thread : threads) thread.join();
}

Message await_news(Mailbox& mailbox, uint32_t kind) {
  for (;;) {
    for (const Message& message : mailbox.collect(Seconds(0.005))) {
      if (message.kind == kind) return message;
    }
  }
}

TEST(lines_are_told_watched_and_closed_from_several_threads) {
  constexpr uint32_t kNews = 100;
  for (int round = 0; round < 5; ++round) {
    Mailbox here(kSecret, 0, kLongTimeout), there(kSecret, 1, kLongTimeout);
    Mailbox fickle(kSecret, 2, Seconds(0.04));
    here.lines().watch({{1, there.lines().address()}});
    side_by_side(3, [&](int number) {
      for (uint64_t turn = 0; turn < 20; ++turn) {
        if (number == 0) here.lines().tell({kNews, 0, 0, 5});
        if (number == 1) fickle.lines().watch({{turn % 2, there.lines().address()}});
        if (number == 2) fickle.lines().tell({kNews, 0, 2, 5});
      }
    });
    CHECK_EQ(await_news(there, kNews).value, 5);
    side_by_side(3, [&](int number) {
      number == 0 ? there.lines().tell({kNews, 0, 1, 5}) : there.lines().close();
    });
    CHECK_EQ(await_news(here, Mailbox::kLoss).token, 1);
  }
}

TEST(all_lookouts_trip_when_one_leaves_or_gives_up_while_hooks_come_and_go) {
  constexpr int kSize = 4;
  for (const bool gives_up : {false, true}) {
    std::vector<std::unique_ptr<Lookout>> lookouts;
    for (int rank = 0; rank < kSize; ++rank) {
      lookouts.push_back(std::make_unique<Lookout>(kSecret, rank, kSize, kLongTimeout));
    }
    side_by_side(kSize, [&](int rank) {
      std::map<uint64_t, std::string> addresses;
      for (int other : lookouts[rank]->neighbours()) addresses[other] = lookouts[other]->address();
      lookouts[rank]->watch(addresses);
    });
    std::this_thread::sleep_for(50ms);
    side_by_side(2 * kSize, [&](int number) {
      Lookout& lookout = *lookouts[number / 2];
      if (number / 2 == 3) return gives_up ? lookout.give_up() : lookout.leave();
      while (!lookout.is_tripped()) {
        int calls = 0;
        const Tripwire::Hook hook(lookout, [&] { ++calls; });
        lookout.begin_exchange();
        std::this_thread::sleep_for(1ms);
      }
      CHECK(lookout.reason().starts_with("Rank 3 ") && lookout.blame().starts_with("Rank 3 "));
    });
    side_by_side(kSize, [&](int rank) { lookouts[rank].reset(); });
  }
}

TEST(a_tripwire_that_many_trip_has_one_reason_and_calls_a_hook_once) {
  for (int round = 0; round < 50; ++round) {
    Tripwire tripwire;
    int calls = 0;
    const Tripwire::Hook hook(tripwire, [&] { ++calls; });
    std::string reasons[4];
    side_by_side(4, [&](int number) {
      if (number >= 2) tripwire.trip("A reason too long to lie in the string: " + show(number));
      while (!tripwire.is_tripped()) std::this_thread::yield();
      reasons[number] = tripwire.reason();
    });
    CHECK(calls == 1 && std::ranges::count(reasons, reasons[0]) == 4);
  }
}

}  // namespace bucketred::testing::watching
