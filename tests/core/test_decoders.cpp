#include <algorithm>

#include "core/error.h"
#include "core/ledger.h"
#include "core/limits.h"
#include "decoders.h"
#include "support.h"

namespace bucketred::testing {
namespace decoders {

void garble(std::string& bytes, Random& random) {
  const size_t at = random.below(bytes.size() + 1), word = at / 8 * 8;
  const uint64_t edges[] = {0, 1, 2, 3, 0x7fffffff, uint64_t{1} << 32, ~uint64_t{0}};
  const auto edge = reinterpret_cast<const char*>(&edges[random.below(std::size(edges))]);
  switch (random.below(8)) {
    case 0:
      bytes.erase(at, 1 + random.below(4));
      break;
    case 1:
      bytes.insert(at, 1 + random.below(9), '\xff');
      break;
    case 2:
    case 3:
      bytes.replace(word, 8, edge, 8);
      break;
    default:
      bytes.replace(at, 1, 1, static_cast<char>(random.below(random.one_in(2) ? 4 : 256)));
  }
}

// Returns how many of the inputs were accepted.
int feed_garbled(const char* name, int trials) {
  const Decoder& decoder = decoder_named(name);
  const std::vector<std::string> samples = decoder.samples();
  for (const std::string& sample : samples) CHECK(decoder.feed(sample));
  Random random(1);
  int accepted = 0;
  for (int trial = 0; trial < trials; ++trial) {
    std::string bytes = samples[trial % samples.size()];
    for (int left = 1 << random.below(4); left > 0; --left) garble(bytes, random);
    accepted += decoder.feed(bytes);
  }
  return accepted;
}

void check_some_are_refused(const char* name) {
  const int accepted = feed_garbled(name, 4000);
  CHECK(accepted > 100 && accepted < 3900);
}

TEST(garbled_descriptors_are_refused_or_give_a_sound_plan) {
  check_some_are_refused("descriptors");
}
TEST(a_garbled_poll_is_refused_or_keeps_this_ranks_answer) {
  check_some_are_refused("all_gather_bytes");
}
TEST(garbled_habits_are_left_unused_or_give_a_sound_plan) { check_some_are_refused("archive"); }
TEST(any_ledgers_give_a_sound_plan) { CHECK_EQ(feed_garbled("ledger", 300), 300); }
TEST(any_negotiation_asks_only_for_parameters_that_exist) {
  CHECK_EQ(feed_garbled("negotiation", 2000), 2000);
}

std::string refusal_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    CHECK(error.kind() == Error::Kind::usage);
    return error.what();
  }
  return "";
}

std::string refusal_of(const std::vector<Descriptor>& module) {
  return refusal_of([&] { make_roster({{encode(module), {1, 2}}}); });
}

TEST(a_name_may_be_as_long_as_its_limit_and_no_longer) {
  CHECK_EQ(refusal_of({parameter(std::string(limits::kNameBytes, '\xe9'), {1})}), "");
  CHECK_EQ(refusal_of({parameter(std::string(limits::kNameBytes + 1, 'x'), {1})}),
           "On ranks 1-2, the module has more than 65536 bytes in the name of a tensor, which is "
           "bucketred's limit. Shorten it.");
}

TEST(a_tensor_may_have_as_many_dimensions_as_their_limit_and_no_more) {
  const auto with = [](size_t dims) { return parameter("w", std::vector<int64_t>(dims, 1)); };
  CHECK_EQ(refusal_of({with(limits::kDimensions)}), "");
  CHECK(refusal_of({with(limits::kDimensions + 1)}).find("1024 dimensions") != std::string::npos);
}

TEST(a_module_may_have_as_many_elements_as_their_limit_and_no_more) {
  const auto most = static_cast<int64_t>(limits::kElements);
  const Descriptor half = parameter("a", {most / 4, 2});
  CHECK_EQ(refusal_of({half, parameter("b", {most / 2})}), "");
  for (const std::vector<int64_t>& shape :
       {std::vector{most / 2 + 1}, {most, most}, {most, most, 0}}) {
    CHECK(refusal_of({half, parameter("b", shape)}).find(" elements") != std::string::npos);
  }
}

TEST(a_count_of_tensors_beyond_the_limit_is_refused_before_any_is_read) {
  const auto claiming = [](uint64_t count) {
    std::string bytes = encode({}).substr(0, 1);
    for (; count >= 0x80; count >>= 7) bytes += static_cast<char>(count | 0x80);
    return bytes + static_cast<char>(count) + std::string(2 * limits::kTensors, '\xff');
  };
  CHECK(mismatch_of([&] { decode(claiming(limits::kTensors)); }));
  CHECK(refusal_of([&] {
          decode(claiming(limits::kTensors + 1));
        }).find("1048576 parameters and buffers") != std::string::npos);
}

TEST(the_ledger_of_the_largest_wrapper_has_seven_bits_a_tensor) {
  struct Scale : LoneChannel {
    void raw_or(std::span<uint64_t> words) override { bytes += words.size_bytes(); }
    size_t bytes = 0;
  } scale;
  const size_t sizes[] = {limits::kTensors};
  Ledger(sizes).exchange(scale);
  CHECK(scale.bytes >= 896 << 10 && scale.bytes < 897 << 10);
}

TEST(a_poll_may_carry_as_many_bytes_as_its_limit_and_no_more) {
  struct Claim : ControlChannel {
    int rank() const override { return 0; }
    int size() const override { return 2; }
    void raw_or(std::span<uint64_t> words) override {
      if (words.size() > kFrameWords) throw words.size_bytes() + 8 * (kFrameWords - kHeaderWords);
      if (words.size() == kHeaderWords + 4) words.back() = length;
    }
    uint64_t length = limits::kGatheredBytes - 4;
  } claim;
  size_t carried = 0;
  try {
    all_gather_bytes(claim, {"a test"}, "mine");
  } catch (size_t bytes) {
    carried = bytes;
  }
  CHECK_EQ(carried, limits::kGatheredBytes);
  for (uint64_t length : {limits::kGatheredBytes - 3, ~uint64_t{0}}) {
    claim.length = length;
    CHECK(refusal_of([&] {
            all_gather_bytes(claim, {"a test"}, "mine");
          }).starts_with("With the message of rank 1, "));
  }
}

}  // namespace decoders
}  // namespace bucketred::testing
