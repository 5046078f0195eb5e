#include "decoders.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/forecast.h"
#include "core/limits.h"
#include "core/negotiation.h"
#include "core/planner.h"
#include "core/shard_spec.h"
#include "support.h"

namespace bucketred::testing {
namespace decoders {

std::span<uint64_t> without_header(std::span<uint64_t> words) {
  return words.subspan(std::min(words.size(), ControlChannel::kHeaderWords));
}

// Rank 0 of three. The bytes are what the others add to each merge, and then they add nothing.
class Noise : public ControlChannel {
 public:
  explicit Noise(const std::string& bytes) : rest_(bytes) {}

  int rank() const override { return 0; }
  int size() const override { return 3; }
  bool is_spent() const { return rest_.empty(); }

  void raw_or(std::span<uint64_t> words) override {
    CHECK(words.size_bytes() <= limits::kGatheredBytes);
    for (uint64_t& word : without_header(words)) word |= next();
  }

  uint64_t next() {
    uint64_t word = 0;
    rest_.remove_prefix(rest_.copy(reinterpret_cast<char*>(&word), sizeof(word)));
    return word;
  }

 private:
  std::string_view rest_;
};

template <typename Number>
std::string as_bytes(const std::vector<Number>& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(Number)};
}

template <typename Body>
bool is_accepted(const Body& body) {
  try {
    body();
    return true;
  } catch (const Error& error) {
    CHECK(error.kind() == Error::Kind::mismatch || error.kind() == Error::Kind::usage);
    return false;
  }
}

void check_is_sound(const Plan& plan, std::span<const RosterEntry> parameters) {
  std::vector<bool> is_placed(parameters.size());
  for (const BucketPlan& bucket : plan.buckets) {
    int64_t end = 0;
    for (const Member& member : bucket.members) {
      const RosterEntry& agreed = parameters[member.index];
      CHECK(!is_placed[member.index] && !agreed.lazy && !agreed.unbucketed);
      CHECK(member.offset >= end && member.numel >= 0 && member.numel == agreed.numel());
      is_placed[member.index] = true;
      end = member.offset + member.numel;
    }
    CHECK_EQ(bucket.numel, end);
  }
}

std::vector<Descriptor> small_module() {
  std::vector<Descriptor> all = {parameter("w", {3, 200}), parameter("b", {}),
                                 parameter("lazy", {0}), parameter("mean", {3})};
  all[0].order = {1, 0};
  all[2].lazy = true;
  all[3].role = Role::buffer;
  return all;
}

bool feed_descriptors(const std::string& bytes) {
  if (!is_accepted([&] { CHECK(encode(decode(bytes)) == bytes); })) return false;
  const Answer theirs{bytes, {0, 2}}, ours{encode(small_module()), {1}};
  for (const std::vector<Answer>& answers : {std::vector{theirs}, std::vector{theirs, ours}}) {
    is_accepted([&] {
      const Roster roster = make_roster(answers);
      check_is_sound(Planner(roster.parameters, {64}).plan(), roster.parameters);
      ShardPlanner cutter(3);
      for (const RosterEntry& agreed : roster.parameters) {
        const ShardSpec cut = cutter.cut(agreed.numel());
        int64_t held = 0;
        for (int rank = 0; rank < 3; ++rank) held += cut.stop(rank) - cut.start(rank);
        CHECK(held == agreed.numel() && agreed.bytes() >= held);
        for (int64_t dim : agreed.order) CHECK(agreed.shape[dim] >= 0);
      }
    });
  }
  return true;
}

std::vector<std::string> sample_descriptors() {
  std::vector<Descriptor> other = small_module();
  other[2] = parameter("lazy", {int64_t{1} << 27, 1 << 28});
  other[3].role = Role::cache;
  return {encode(small_module()), encode(other)};
}

const char kOwnAnswer[] = "mine";

bool feed_poll(const std::string& bytes) {
  // Lengths that are large and still allowed would only make this slow.
  Noise lengths(bytes);
  for (int word = 0; word < 6; ++word) {
    const uint64_t length = lengths.next();
    if (word % 2 && length > 1 << 16 && length <= limits::kGatheredBytes) return false;
  }
  Noise noise(bytes);
  return is_accepted([&] {
    size_t ranks = 0;
    const std::vector<Answer> answers = all_gather_bytes(noise, {"a test"}, kOwnAnswer);
    for (const Answer& answer : answers) ranks += answer.ranks.size();
    CHECK_EQ(ranks, 3);
    CHECK_EQ(answers.front().text, kOwnAnswer);
  });
}

std::vector<std::string> sample_polls() {
  struct Recorder : ControlChannel {
    explicit Recorder(ControlChannel& real) : real(real) {}
    int rank() const override { return real.rank(); }
    int size() const override { return real.size(); }
    void raw_or(std::span<uint64_t> words) override {
      real.raw_or(words);
      words = without_header(words);
      bytes += as_bytes(std::vector(words.begin(), words.end()));
    }
    ControlChannel& real;
    std::string bytes;
  };
  std::vector<std::string> samples;
  for (const char* theirs : {kOwnAnswer, "what the others say"}) {
    run_ranks(3, [&](ControlChannel& channel) {
      Recorder recorder(channel);
      all_gather_bytes(recorder, {"a test"}, channel.rank() == 0 ? kOwnAnswer : theirs);
      if (channel.rank() == 0) samples.push_back(recorder.bytes);
    });
  }
  return samples;
}

std::vector<RosterEntry> mixed_parameters(size_t count) {
  std::vector<RosterEntry> all = parameters(count);
  all[1].unbucketed = all[2].lazy = true;
  all[3].trainable = false;
  return all;
}

void play_round(Planner& planner, Forecast& forecast, std::span<const RosterEntry> all,
                ControlChannel& channel) {
  forecast.begin_round();
  forecast.start_guessing([](Index) { return Forecast::Expectation::unlisted; });
  const size_t sizes[] = {1, all.size()};
  Ledger ledger(sizes);
  Section section = ledger.section(1);
  for (Index index = 0; index < all.size(); index += 2) {
    forecast.arrive(index, index % 4 == 0);
    section.set(Section::Mark::packed, index);
  }
  ledger.exchange(channel);
  CHECK(section.finish_order() >= 0 && section.finish_order() < 64 && section.is_used(0));
  forecast.learn();
  if (planner.review(section, forecast.last_arrivals(), channel)) forecast.adopt(planner.plan());
  check_is_sound(planner.plan(), all);
}

// A ledger has no length or index in it, so all bits mean something.
bool feed_ledgers(const std::string& bytes) {
  static const std::vector<RosterEntry> all = mixed_parameters(70);
  Planner planner(all, {100});
  Forecast forecast(planner.plan());
  for (Noise noise(bytes); !noise.is_spent();) play_round(planner, forecast, all, noise);
  return true;
}

bool feed_negotiation(const std::string& bytes) {
  Noise noise(bytes);
  const size_t count = noise.next() % 200, units = noise.next() % 200;
  Requests requests(count, /*in_backward=*/true, /*is_careful=*/false);
  if (count > 0) requests.offer(count - 1, /*overdue=*/true);
  Negotiation negotiation(Negotiation::Barrier::collective, /*is_in_round=*/true, 2, units,
                          requests);
  if (units > 0) negotiation.ask_for(units - 1);
  negotiation.exchange(noise);
  CHECK(negotiation.least() <= Negotiation::Barrier::collective &&
        (units == 0 || negotiation.is_asked_for(units - 1)));
  const std::vector<size_t> due = negotiation.requests().due();
  CHECK(std::ranges::is_sorted(due) && (count == 0 ? due.empty() : due.back() == count - 1));
  return true;
}

std::vector<std::string> sample_words() {
  std::vector<uint64_t> words(120);
  words[0] = words[1] = 70;
  return {as_bytes(words)};
}

bool feed_archive(const std::string& bytes) {
  static const std::vector<RosterEntry> all = mixed_parameters(6);
  std::vector<int64_t> numbers;
  for (Noise noise(bytes); !noise.is_spent();) numbers.push_back(noise.next());
  Archive archive(numbers);
  Planner planner(all, {20});
  planner.serialize(archive);
  Forecast forecast(planner.plan());
  forecast.serialize(archive);
  if (archive.has_failed()) return false;
  check_is_sound(planner.plan(), all);
  LoneChannel channel;
  for (int round = 0; round < 2; ++round) play_round(planner, forecast, all, channel);
  return true;
}

std::vector<std::string> sample_archives() {
  const std::vector<RosterEntry> all = mixed_parameters(6);
  Planner planner(all, {20});
  Forecast forecast(planner.plan());
  LoneChannel channel;
  play_round(planner, forecast, all, channel);
  Archive archive;
  planner.serialize(archive);
  forecast.serialize(archive);
  return {as_bytes(archive.numbers())};
}

const Decoder kAll[] = {
    {"descriptors", feed_descriptors, sample_descriptors},
    {"all_gather_bytes", feed_poll, sample_polls},
    {"ledger", feed_ledgers, sample_words},
    {"negotiation", feed_negotiation, sample_words},
    {"archive", feed_archive, sample_archives},
};

}  // namespace decoders

const Decoder& decoder_named(const std::string& name) {
  for (const Decoder& decoder : decoders::kAll) {
    if (name == decoder.name) return decoder;
  }
  fail(__FILE__, __LINE__, "There is no decoder named " + name);
}

}  // namespace bucketred::testing
