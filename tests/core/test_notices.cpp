#include "core/notices.h"
#include "support.h"

namespace bucketred::testing {
namespace {

Ledger blank() { return Ledger(std::vector<size_t>{70, 3}); }

// Returns the ledger, and adds what it has heard of to `heard`.
Ledger await_ledger(Notices& notices, ControlChannel& channel, Index mine,
                    std::vector<size_t>& heard) {
  for (;;) {
    Ledger ledger = blank();
    ledger.section(0).set(Section::Mark::packed, mine);
    if (notices.exchange(channel, ledger)) heard.push_back(notices.count());
    if (!ledger.has(Ledger::Flag::in_backward)) return ledger;
  }
}

TEST(a_rank_at_the_ledger_hears_of_each_wrapper_that_another_launches) {
  run_ranks(3, [](ControlChannel& channel) {
    Notices notices;
    for (int round = 0; round < 3; ++round) {
      const size_t posted = (channel.rank() + round) % 3;
      for (size_t number = 0; number < posted; ++number) notices.post(channel, blank());
      std::vector<size_t> heard;
      Ledger ledger = await_ledger(notices, channel, channel.rank(), heard);
      const std::vector<size_t> expected[] = {{1, 2}, {2}, {}};
      CHECK(heard == expected[posted]);
      for (Index index = 0; index < 4; ++index) {
        CHECK(ledger.section(0).has(Section::Mark::packed, index) == (index < 3));
      }
      notices.reset();
    }
  });
}

}  // namespace
}  // namespace bucketred::testing
