#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bucketred {

// FNV-1a. std::hash may differ between the standard libraries of two hosts.
inline uint64_t digest_text(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

// What an exchange is for, in words that fit "The ranks are in different calls: ... on rank 3".
struct Topic {
  std::string_view name;

  // It is a call of its own, with no collective in flight. Ranks that find each other in different
  // ones of these are still in step afterwards.
  bool stands_alone = false;
};

// The host-to-host path between the ranks of a group. It never touches a device, so using it
// forces no device sync. One thread at a time may use it.
//
// [Note: headers]
// Each exchange begins with a header: a digest of its topic, its number and its length, each also
// complemented. Headers that differ leave a bit set in both after the OR, so every rank sees it in
// that same exchange. The ranks then tell each other where they are, and all throw. The header
// travels with the first words, in a frame that has room for any rank's, and so costs no hop.
class ControlChannel {
 public:
  static constexpr size_t kHeaderWords = 4, kFrameWords = 2047;

  virtual ~ControlChannel() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // The number by which users know a rank. It differs once some have been lost.
  virtual int label(int rank) const { return rank; }

  // Replaces `words` with their bitwise OR over the ranks. It blocks, unless there are none. If the
  // ranks differ in topic or length, all throw a mismatch, or else that they are out of step.
  void all_reduce_or(Topic topic, std::span<uint64_t> words);

  // The OR without a header, which `all_reduce_or` builds on. Lengths up to kFrameWords may differ
  // between ranks, and what lies beyond the shortest is then undefined.
  virtual void raw_or(std::span<uint64_t> words) = 0;

 protected:
  // For a channel whose ranks have changed.
  void restart() { exchanges_ = 0; }

 private:
  [[noreturn]] void refuse(Topic topic, size_t length, uint32_t number);

  uint32_t exchanges_ = 0;
  std::vector<uint64_t> frame_;
};

// A distinct answer in `all_gather_bytes`, and the ranks that gave it, in ascending order.
struct Answer {
  std::string text;
  std::vector<int> ranks;
};

// Tells every rank what all ranks answered, ordered by lowest rank. Equal answers travel once, so
// a thousand ranks that agree cost one answer and a digest each. Answers beyond the limit, or
// garbled ones, are an Error on all ranks.
std::vector<Answer> all_gather_bytes(ControlChannel& channel, Topic topic,
                                     const std::string& answer);

// As `all_gather_bytes`, but each rank is given by its label, for messages to the user.
std::vector<Answer> all_gather_bytes_by_label(ControlChannel& channel, Topic topic,
                                              const std::string& answer);

// "rank 3", or "ranks 0-2, 5". Takes ascending ranks.
std::string name_ranks(std::span<const int> ranks);

}  // namespace bucketred
