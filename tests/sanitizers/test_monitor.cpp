#include <algorithm>

#include "check.h"
#include "monitor/mailbox.h"
#include "monitor/peer_monitor.h"

namespace bucketred::testing::watching {

using namespace monitor;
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

TEST(all_peer_monitors_trip_when_one_leaves_or_gives_up_while_hooks_come_and_go) {
  constexpr int kSize = 4;
  for (const bool gives_up : {false, true}) {
    std::vector<std::unique_ptr<PeerMonitor>> peer_monitors;
    for (int rank = 0; rank < kSize; ++rank) {
      peer_monitors.push_back(std::make_unique<PeerMonitor>(kSecret, rank, kSize, kLongTimeout));
    }
    side_by_side(kSize, [&](int rank) {
      std::map<uint64_t, std::string> addresses;
      for (int other : peer_monitors[rank]->neighbours())
        addresses[other] = peer_monitors[other]->address();
      peer_monitors[rank]->watch(addresses);
    });
    std::this_thread::sleep_for(50ms);
    side_by_side(2 * kSize, [&](int number) {
      PeerMonitor& peer_monitor = *peer_monitors[number / 2];
      if (number / 2 == 3) return gives_up ? peer_monitor.give_up() : peer_monitor.leave();
      while (!peer_monitor.is_tripped()) {
        int calls = 0;
        const AbortSignal::Hook hook(peer_monitor, [&] { ++calls; });
        peer_monitor.begin_exchange();
        std::this_thread::sleep_for(1ms);
      }
      CHECK(peer_monitor.reason().starts_with("Rank 3 ") &&
            peer_monitor.blame().starts_with("Rank 3 "));
    });
    side_by_side(kSize, [&](int rank) { peer_monitors[rank].reset(); });
  }
}

TEST(a_abort_signal_that_many_trip_has_one_reason_and_calls_a_hook_once) {
  for (int round = 0; round < 50; ++round) {
    AbortSignal abort_signal;
    int calls = 0;
    const AbortSignal::Hook hook(abort_signal, [&] { ++calls; });
    std::string reasons[4];
    side_by_side(4, [&](int number) {
      if (number >= 2) abort_signal.trip("A reason too long to lie in the string: " + show(number));
      while (!abort_signal.is_tripped()) std::this_thread::yield();
      reasons[number] = abort_signal.reason();
    });
    CHECK(calls == 1 && std::ranges::count(reasons, reasons[0]) == 4);
  }
}

}  // namespace bucketred::testing::watching
