#include "core/channel.h"

#include <cstring>
#include <map>

namespace bucketred {
namespace {

// FNV-1a. std::hash may differ between the standard libraries of two hosts.
uint64_t digest(const std::string& text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

}  // namespace

std::vector<Answer> poll(Channel& channel, const std::string& answer) {
  std::vector<uint64_t> summaries(2 * channel.size());
  summaries[2 * channel.rank()] = digest(answer);
  summaries[2 * channel.rank() + 1] = answer.size();
  channel.merge(summaries);

  std::vector<Answer> answers;
  std::map<std::pair<uint64_t, uint64_t>, size_t> known;
  size_t total = 0;
  for (int rank = 0; rank < channel.size(); ++rank) {
    const uint64_t length = summaries[2 * rank + 1];
    auto [place, is_new] = known.try_emplace({summaries[2 * rank], length}, answers.size());
    if (is_new) {
      answers.push_back({std::string(length, '\0'), {}});
      total += length;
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
    if (each.ranks.front() == channel.rank()) std::memcpy(cursor, answer.data(), answer.size());
    cursor += each.text.size();
  }
  channel.merge(texts);
  cursor = reinterpret_cast<char*>(texts.data());
  for (Answer& each : answers) {
    std::memcpy(each.text.data(), cursor, each.text.size());
    cursor += each.text.size();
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
