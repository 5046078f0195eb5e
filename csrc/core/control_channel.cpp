#include "core/control_channel.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/limits.h"

namespace bucketred {
namespace {

[[noreturn]] void refuse_length(int rank) {
  throw Error(Error::Kind::usage,
              "With the message of rank " + std::to_string(rank) + ", the ranks have more than " +
                  std::to_string(limits::kGatheredBytes) +
                  " bytes to tell each other at once, which is bucketred's limit. Wrap the module "
                  "in parts, and check that all ranks run the same version of bucketred.");
}

[[noreturn]] void refuse_text(int rank) {
  throw Error(Error::Kind::mismatch,
              "The message of rank " + std::to_string(rank) +
                  " has arrived garbled. Check that all ranks make the same calls, with the same "
                  "version of bucketred.");
}

constexpr Topic kExplanation{"the report of ranks that are in different calls"};

constexpr char kSameCalls[] =
    ". Make the same calls on every rank and in the same order, also on one that had no batch.";

// Each answer is a topic's name, a line break, and what else its header had.
std::string name_calls(const std::vector<Answer>& answers) {
  constexpr size_t kShown = 4;
  const auto name_in = [](const Answer& answer) {
    return answer.text.substr(0, answer.text.find('\n'));
  };
  const bool have_one_name = std::ranges::all_of(
      answers, [&](const Answer& each) { return name_in(each) == name_in(answers.front()); });
  std::string text;
  for (const Answer& answer : std::span(answers).first(std::min(answers.size(), kShown))) {
    std::string call = have_one_name ? answer.text : name_in(answer);
    std::ranges::replace(call, '\n', ' ');
    text += (text.empty() ? "" : ", and ") + call + " on " + name_ranks(answer.ranks);
  }
  return text;
}

}  // namespace

void ControlChannel::all_reduce_or(Topic topic, std::span<uint64_t> words) {
  if (words.empty()) return;
  const uint32_t number = exchanges_++;
  const uint64_t name = digest_text(topic.name), place = uint64_t{number} << 32 ^ words.size();
  const std::span<uint64_t> first = words.first(std::min(words.size(), kFrameWords - kHeaderWords));
  frame_.assign({name, ~name, place, ~place});
  frame_.insert(frame_.end(), first.begin(), first.end());
  raw_or(frame_);
  if ((frame_[0] & frame_[1]) || (frame_[2] & frame_[3])) refuse(topic, words.size(), number);
  std::ranges::copy(std::span(frame_).subspan(kHeaderWords), first.begin());
  if (words.size() > first.size()) raw_or(words.subspan(first.size()));
}

void ControlChannel::refuse(Topic topic, size_t length, uint32_t number) {
  if (topic.name == kExplanation.name) refuse_text(label(rank()));
  restart();
  const std::string mine = std::string(topic.name) + "\n(exchange " + std::to_string(number) +
                           ", of " + std::to_string(length) + " words)";
  const std::string message = "The ranks are in different calls: " +
                              name_calls(all_gather_bytes_by_label(*this, kExplanation, mine)) +
                              kSameCalls;
  uint64_t is_midway[] = {!topic.stands_alone};
  try {
    all_reduce_or(kExplanation, is_midway);
  } catch (const Error& error) {
    // A rank that has finished this exchange may hang up before the others have.
    if (error.kind() != Error::Kind::peer_lost) throw;
    is_midway[0] = true;
  }
  throw Error(is_midway[0] ? Error::Kind::out_of_step : Error::Kind::mismatch, message);
}

std::vector<Answer> all_gather_bytes(ControlChannel& channel, Topic topic,
                                     const std::string& answer) {
  std::vector<uint64_t> summaries(2 * channel.size());
  summaries[2 * channel.rank()] = digest_text(answer);
  summaries[2 * channel.rank() + 1] = answer.size();
  channel.all_reduce_or(topic, summaries);
  const auto digest_of = [&](int rank) { return summaries[2 * rank]; };
  const auto length_of = [&](int rank) { return summaries[2 * rank + 1]; };

  std::vector<Answer> answers;
  std::map<std::pair<uint64_t, uint64_t>, size_t> known;
  size_t total = 0;
  for (int rank = 0; rank < channel.size(); ++rank) {
    auto [place, is_new] = known.try_emplace({digest_of(rank), length_of(rank)}, answers.size());
    if (is_new) {
      if (length_of(rank) > limits::kGatheredBytes - total) refuse_length(channel.label(rank));
      answers.emplace_back();
      total += length_of(rank);
    }
    answers[place->second].ranks.push_back(rank);
  }
  if (answers.size() == 1) {
    answers.front().text = answer;
    return answers;
  }

  std::vector<uint64_t> texts((total + 7) / 8);
  char* cursor = reinterpret_cast<char*>(texts.data());
  for (const Answer& each : answers) {
    const int first = each.ranks.front();
    if (first == channel.rank()) answer.copy(cursor, length_of(first));
    cursor += length_of(first);
  }
  channel.all_reduce_or(topic, texts);
  cursor = reinterpret_cast<char*>(texts.data());
  for (Answer& each : answers) {
    const int first = each.ranks.front();
    each.text.assign(cursor, length_of(first));
    if (digest_text(each.text) != digest_of(first)) refuse_text(channel.label(first));
    cursor += length_of(first);
  }
  return answers;
}

std::vector<Answer> all_gather_bytes_by_label(ControlChannel& channel, Topic topic,
                                              const std::string& answer) {
  std::vector<Answer> answers = all_gather_bytes(channel, topic, answer);
  for (Answer& each : answers) {
    for (int& rank : each.ranks) rank = channel.label(rank);
  }
  return answers;
}

std::string name_ranks(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0; first < ranks.size();) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (first > 0) text += ", ";
    text += std::to_string(ranks[first]);
    if (last > first) text.append("-").append(std::to_string(ranks[last]));
    first = last + 1;
  }
  return text;
}

}  // namespace bucketred
