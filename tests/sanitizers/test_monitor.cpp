#include <algorithm>

#include "check.h"
#include "monitor/abort_on_loss.h"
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

Message await_event(PeerMonitor& monitor, Message::Kind kind) {
  for (;;) {
    for (const Message& event : monitor.take_events(Seconds(0.005))) {
      if (event.kind == kind) return event;
    }
  }
}

TEST(monitors_broadcast_watch_answer_and_close_from_several_threads) {
  constexpr auto kKind = Message::Kind::regroup;
  for (int round = 0; round < 5; ++round) {
    PeerMonitor here(kSecret, 0, kLongTimeout), there(kSecret, 1, kLongTimeout);
    PeerMonitor fickle(kSecret, 2, Seconds(0.04));
    here.watch({{1, there.address()}});
    side_by_side(4, [&](int number) {
      for (uint64_t turn = 0; turn < 20; ++turn) {
        if (number == 0) here.broadcast({kKind, 0, 0, 5});
        if (number == 1) fickle.watch({{turn % 2, there.address()}});
        if (number == 2) fickle.broadcast({kKind, 0, 2, 5});
        if (number < 3) continue;
        fickle.rank_status()->note_round();
        const StatusReply reply = query_status({{2, fickle.address()}}, kSecret).at(2);
        CHECK_EQ(std::get<RankStatus::Snapshot>(reply).rounds, turn + 1);
      }
    });
    CHECK_EQ(await_event(there, kKind).value, 5);
    side_by_side(
        3, [&](int number) { number == 0 ? there.broadcast({kKind, 0, 1, 5}) : there.close(); });
    CHECK_EQ(await_event(here, Message::Kind::peer_closed).token, 1);
  }
}

TEST(all_ranks_abort_when_one_leaves_or_gives_up_while_hooks_come_and_go) {
  constexpr int kSize = 4;
  for (const bool gives_up : {false, true}) {
    std::vector<std::unique_ptr<AbortOnLoss>> rules;
    std::vector<std::string> addresses;
    for (int rank = 0; rank < kSize; ++rank) {
      const auto monitor = std::make_shared<PeerMonitor>(kSecret, rank, kLongTimeout);
      addresses.push_back(monitor->address());
      rules.push_back(std::make_unique<AbortOnLoss>(monitor));
    }
    side_by_side(kSize, [&](int rank) { rules[rank]->watch(addresses); });
    std::this_thread::sleep_for(50ms);
    side_by_side(2 * kSize, [&](int number) {
      AbortOnLoss& rule = *rules[number / 2];
      if (number / 2 == 3) return gives_up ? rule.give_up() : rule.leave();
      while (!rule.is_aborted()) {
        int calls = 0;
        const AbortSignal::Hook hook(rule, [&] { ++calls; });
        rule.begin_exchange();
        std::this_thread::sleep_for(1ms);
      }
      CHECK(rule.reason().starts_with("Rank 3 ") && rule.describe_loss().starts_with("Rank 3 "));
    });
    side_by_side(kSize, [&](int rank) { rules[rank].reset(); });
  }
}

TEST(an_abort_signal_that_many_fire_has_one_reason_and_calls_a_hook_once) {
  for (int round = 0; round < 50; ++round) {
    AbortSignal abort_signal;
    int calls = 0;
    const AbortSignal::Hook hook(abort_signal, [&] { ++calls; });
    std::string reasons[4];
    side_by_side(4, [&](int number) {
      if (number >= 2)
        abort_signal.abort("A reason too long to lie in the string: " + show(number));
      while (!abort_signal.is_aborted()) std::this_thread::yield();
      reasons[number] = abort_signal.reason();
    });
    CHECK(calls == 1 && std::ranges::count(reasons, reasons[0]) == 4);
  }
}

}  // namespace bucketred::testing::watching
