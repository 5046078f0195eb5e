// What travels over the channel: polls, descriptors and the ledger.
#include <limits>

#include "core/error.h"
#include "core/ledger.h"
#include "support.h"

namespace bucketred::testing {
namespace {

using Flag = Section::Flag;
using Mark = Section::Mark;

constexpr Mark kMarks[] = {Mark::packed, Mark::dense, Mark::sparse};
constexpr Flag kFlags[] = {
    Flag::touched,   Flag::absent, Flag::closed, Flag::changed, Flag::parameters_changed,
    Flag::disordered};

std::string named(const std::vector<int>& ranks) { return name_ranks(ranks); }

TEST(ranks_are_named_in_runs) {
  CHECK_EQ(named({3}), "rank 3");
  CHECK_EQ(named({0, 1}), "ranks 0-1");
  CHECK_EQ(named({0, 2}), "ranks 0, 2");
  CHECK_EQ(named({0, 1, 2, 5}), "ranks 0-2, 5");
  CHECK_EQ(named({1, 3, 4, 5, 1022, 1023}), "ranks 1, 3-5, 1022-1023");
}

TEST(a_unanimous_poll_takes_one_merge) {
  LoneChannel channel;
  CHECK_EQ(all_gather_bytes(channel, {"a test"}, "yes").at(0).text, "yes");
  CHECK_EQ(channel.merges, 1);
}

TEST(a_unanimous_poll_lists_every_rank_under_one_answer) {
  run_ranks(4, [](ControlChannel& channel) {
    for (const char* text : {"", "same"}) {
      const std::vector<Answer> answers = all_gather_bytes(channel, {"a test"}, text);
      CHECK_EQ(answers.size(), 1);
      CHECK_EQ(answers[0].text, text);
      CHECK_EQ(answers[0].ranks, {0, 1, 2, 3});
    }
  });
}

TEST(a_poll_groups_equal_answers_in_order_of_lowest_rank) {
  const std::vector<std::string> texts = {"zebra", "", "zebra", "aardvarks", "", "zebrb"};
  run_ranks(6, [&](ControlChannel& channel) {
    std::vector<std::string> heard;
    std::vector<std::vector<int>> ranks;
    for (const Answer& answer : all_gather_bytes(channel, {"a test"}, texts[channel.rank()])) {
      heard.push_back(answer.text);
      ranks.push_back(answer.ranks);
    }
    CHECK_EQ(heard, {"zebra", "", "aardvarks", "zebrb"});
    CHECK_EQ(ranks, {{0, 2}, {1, 4}, {3}, {5}});
  });
}

TEST(a_poll_carries_any_bytes_of_any_length) {
  const auto text_of = [](int rank) {
    Random random(rank);
    std::string text(rank, '\0');
    for (char& byte : text) byte = static_cast<char>(random.one_in(3) ? 0 : random.below(256));
    return text;
  };
  run_ranks(20, [&](ControlChannel& channel) {
    const std::vector<Answer> answers =
        all_gather_bytes(channel, {"a test"}, text_of(channel.rank()));
    CHECK_EQ(answers.size(), 20);
    for (int rank = 0; rank < 20; ++rank) CHECK(answers[rank].text == text_of(rank));
  });
}

std::vector<Descriptor> varied_descriptors() {
  std::vector<Descriptor> all(7, parameter("layer.weight", {127, 128, 16384}));
  all[0] = Descriptor();
  all[0].role = Role::sharded;
  all[1].name = std::string("gr\xc3\xb6\xc3\x9f\0e", 8) + std::string(300, 'x');
  all[1].role = Role::buffer;
  all[2].shape = {0, 1, int64_t{1} << 55};
  all[2].role = Role::cache;
  all[3].order = {2, 0, 1};
  all[3].role = Role::sharded;
  all[4].device_slot = 7;
  all[4].wire_type = -1;
  all[4].lazy = true;
  all[5].fresh = true;
  all[6].unbucketed = true;
  return all;
}

TEST(descriptors_survive_encoding) {
  CHECK(decode(encode(varied_descriptors())) == varied_descriptors());
  CHECK(decode(encode({})).empty());
}

TEST(truncated_or_extended_descriptors_are_a_mismatch) {
  const std::string bytes = encode(varied_descriptors());
  for (size_t length = 0; length < bytes.size(); ++length) {
    CHECK(mismatch_of([&] { decode(bytes.substr(0, length)); }));
  }
  CHECK(mismatch_of([&] { decode(bytes + '\0'); }));
}

TEST(another_format_asks_for_the_same_version_everywhere) {
  std::string bytes = encode(varied_descriptors());
  ++bytes[0];
  CHECK_EQ(mismatch_of([&] { decode(bytes); }).value(),
           "A rank described its parameters in a format that this rank cannot read. "
           "Install the same version of bucketred on every host.");
}

TEST(absurd_lengths_are_refused_without_allocating_them) {
  const std::string format = encode({}).substr(0, 1), huge = std::string(8, '\xff') + '\x7f';
  CHECK(mismatch_of([&] { decode(format + huge); }));
  CHECK(mismatch_of([&] { decode(format + '\x01' + huge); }));
  CHECK(mismatch_of([&] { decode(format + std::string(40, '\xff')); }));
}

// The sanitizers are the check here.
TEST(garbled_descriptors_are_decoded_or_refused_but_never_crash) {
  const std::string bytes = encode(varied_descriptors());
  Random random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    std::string garbled = bytes;
    for (int flips = 1 << random.below(9); flips > 0; --flips) {
      garbled[1 + random.below(bytes.size() - 1)] = static_cast<char>(random.below(256));
    }
    mismatch_of([&] { decode(garbled); });
  }
}

TEST(a_scalar_has_one_element_and_an_empty_tensor_none) {
  CHECK_EQ(parameter("w", {}).numel(), 1);
  CHECK_EQ(parameter("w", {3, 0}).numel(), 0);
  CHECK_EQ(parameter("w", {1 << 20, 1 << 20}).bytes(), int64_t{1} << 42);
  CHECK_EQ(name_shape({}), "[]");
}

int count_bits(Ledger& ledger, const std::vector<size_t>& sizes) {
  int count = ledger.has(Ledger::Flag::failed) + ledger.has(Ledger::Flag::saw_foreign_ordered);
  for (size_t number = 0; number < sizes.size(); ++number) {
    const Section section = ledger.section(number);
    count += section.finish_order();
    for (Flag flag : kFlags) count += section.has(flag);
    for (Mark mark : kMarks) {
      for (Index index = 0; index < sizes[number]; ++index) count += section.has(mark, index);
    }
  }
  return count;
}

TEST(every_mark_in_the_ledger_has_a_bit_of_its_own) {
  const std::vector<size_t> sizes = {1, 0, 64, 65, 129};
  for (size_t number = 0; number < sizes.size(); ++number) {
    for (Mark mark : kMarks) {
      for (Index index : first(sizes[number])) {
        Ledger ledger(sizes);
        ledger.section(number).set(mark, index);
        CHECK(ledger.section(number).has(mark, index));
        CHECK_EQ(count_bits(ledger, sizes), 1);
        for (size_t other = 0; other < sizes.size(); ++other) {
          for (Mark kind : kMarks) {
            CHECK_EQ(ledger.section(other).any(kind), other == number && kind == mark);
          }
        }
      }
    }
  }
}

TEST(every_flag_in_the_ledger_has_a_bit_of_its_own_and_stays_set) {
  const std::vector<size_t> sizes = {3, 0};
  Ledger ledger(sizes);
  int count = 0;
  const auto raise = [&](auto& holder, auto flag) {
    holder.set(flag, false);
    CHECK(!holder.has(flag));
    holder.set(flag);
    holder.set(flag, false);
    CHECK(holder.has(flag));
    CHECK_EQ(count_bits(ledger, sizes), ++count);
  };
  raise(ledger, Ledger::Flag::failed);
  raise(ledger, Ledger::Flag::saw_foreign_ordered);
  for (Section section : {ledger.section(0), ledger.section(1)}) {
    for (Flag flag : kFlags) raise(section, flag);
  }
}

TEST(an_exchanged_ledger_holds_what_any_rank_wrote) {
  run_ranks(3, [](ControlChannel& channel) {
    const std::vector<size_t> sizes = {2, 100};
    Ledger ledger(sizes);
    ledger.set(Ledger::Flag::failed, channel.rank() == 1);
    ledger.section(0).set(Flag::changed, channel.rank() == 2);
    ledger.section(1).set(Mark::dense, 40 * channel.rank());
    ledger.exchange(channel);
    CHECK(ledger.has(Ledger::Flag::failed) && ledger.section(0).has(Flag::changed));
    for (Index index : {0, 40, 80}) CHECK(ledger.section(1).has(Mark::dense, index));
    CHECK_EQ(count_bits(ledger, sizes), 5);
  });
}

TEST(ranks_in_different_calls_that_stand_alone_all_throw_and_stay_in_step) {
  run_ranks(4, [](ControlChannel& channel) {
    const Topic topic{channel.rank() == 2 ? "save()" : "step()", /*stands_alone=*/true};
    CHECK_EQ(mismatch_of([&] { all_gather_bytes(channel, topic, "alike"); }).value(),
             "The ranks are in different calls: step() on ranks 0-1, 3, and save() on rank 2. Make "
             "the same calls on every rank and in the same order, also on one that had no batch.");
    CHECK_EQ(all_gather_bytes(channel, {"a test"}, "still in step").size(), 1);
  });
}

TEST(a_call_that_meets_a_ledger_of_any_length_leaves_all_ranks_out_of_step) {
  for (const size_t size : {1, 100'000}) {
    run_ranks(3, [&](ControlChannel& channel) {
      std::optional<Error::Kind> kind;
      try {
        if (channel.rank() == 0) all_gather_bytes(channel, {"save()", /*stands_alone=*/true}, "");
        Ledger({&size, 1}).exchange(channel);
      } catch (const Error& error) {
        kind = error.kind();
      }
      CHECK(kind == Error::Kind::out_of_step);
    });
  }
}

TEST(payloads_merge_by_or_and_leave_the_marks_alone) {
  run_ranks(3, [](ControlChannel& channel) {
    const size_t sizes[] = {70, 3};
    Ledger ledger(sizes);
    ledger.section(0).set_payload({uint64_t{1} << channel.rank(), 0, 5, ~uint64_t{0}});
    ledger.exchange(channel);
    CHECK(ledger.section(0).payload() == (Section::Payload{7, 0, 5, ~uint64_t{0}}));
    CHECK(ledger.section(1).payload() == Section::Payload{});
    CHECK(!ledger.section(0).any(Section::Mark::packed));
  });
}

TEST(finish_orders_merge_to_their_maximum_and_stop_at_63) {
  run_ranks(3, [](ControlChannel& channel) {
    Ledger ledger(std::vector<size_t>(3, 1));
    ledger.section(0).set_finish_order(0);
    ledger.section(1).set_finish_order(channel.rank());
    ledger.section(2).set_finish_order(500 * channel.rank());
    ledger.exchange(channel);
    CHECK_EQ(ledger.section(0).finish_order(), 0);
    CHECK_EQ(ledger.section(1).finish_order(), 2);
    CHECK_EQ(ledger.section(2).finish_order(), 63);
  });
}

}  // namespace
}  // namespace bucketred::testing
