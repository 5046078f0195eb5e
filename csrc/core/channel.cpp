#include "core/channel.h"

#include <map>

#include "core/error.h"
#include "core/limits.h"

namespace bucketred {
namespace {

// FNV-1a. std::hash may differ between the standard libraries of two hosts.
uint64_t digest(const std::string& text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

[[noreturn]] void refuse_length(int rank) {
  throw Error(Error::Kind::usage,
              "With the message of rank " + std::to_string(rank) + ", the ranks have more than " +
                  std::to_string(limits::kPollBytes) +
                  " bytes to tell each other at once, which is bucketred's limit. Wrap the module "
                  "in parts, and check that all ranks run the same version of bucketred.");
}

[[noreturn]] void refuse_text(int rank) {
  throw Error(Error::Kind::mismatch,
              "The message of rank " + std::to_string(rank) +
                  " has arrived garbled. Check that all ranks make the same calls, with the same "
                  "version of bucketred.");
}

}  // namespace

std::vector<Answer> poll(Channel& channel, const std::string& answer) {
  std::vector<uint64_t> summaries(2 * channel.size());
  summaries[2 * channel.rank()] = digest(answer);
  summaries[2 * channel.rank() + 1] = answer.size();
  channel.merge(summaries);
  const auto digest_of = [&](int rank) { return summaries[2 * rank]; };
  const auto length_of = [&](int rank) { return summaries[2 * rank + 1]; };

  std::vector<Answer> answers;
  std::map<std::pair<uint64_t, uint64_t>, size_t> known;
  size_t total = 0;
  for (int rank = 0; rank < channel.size(); ++rank) {
    auto [place, is_new] = known.try_emplace({digest_of(rank), length_of(rank)}, answers.size());
    if (is_new) {
      if (length_of(rank) > limits::kPollBytes - total) refuse_length(channel.label(rank));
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
  channel.merge(texts);
  cursor = reinterpret_cast<char*>(texts.data());
  for (Answer& each : answers) {
    const int first = each.ranks.front();
    each.text.assign(cursor, length_of(first));
    if (digest(each.text) != digest_of(first)) refuse_text(channel.label(first));
    cursor += length_of(first);
  }
  return answers;
}

std::vector<Answer> poll_by_label(Channel& channel, const std::string& answer) {
  std::vector<Answer> answers = poll(channel, answer);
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
