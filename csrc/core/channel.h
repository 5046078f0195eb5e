#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace bucketred {

// The host-to-host path between the ranks of a group. It never touches a device, so using it
// forces no device sync. Every exchange is built on one operation.
class Channel {
 public:
  virtual ~Channel() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // The number by which users know a rank. It differs once some have been lost.
  virtual int label(int rank) const { return rank; }

  // Replaces `words`, which has one length on all ranks, with its bitwise OR over them. Blocks.
  virtual void merge(std::span<uint64_t> words) = 0;
};

// One of the distinct answers to a poll, and the ranks that gave it, in ascending order.
struct Answer {
  std::string text;
  std::vector<int> ranks;
};

// Tells every rank what all ranks answered, ordered by lowest rank. Equal answers travel once, so
// a thousand ranks that agree cost one answer and a digest each. Answers beyond the limit, or
// garbled ones, are an Error on all ranks.
std::vector<Answer> poll(Channel& channel, const std::string& answer);

// The same, for messages: each rank is given by its label.
std::vector<Answer> poll_by_label(Channel& channel, const std::string& answer);

// "rank 3", or "ranks 0-2, 5". Takes ascending ranks.
std::string name_ranks(std::span<const int> ranks);

}  // namespace bucketred
