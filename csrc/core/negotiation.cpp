#include "core/negotiation.h"

#include <algorithm>
#include <unordered_map>

namespace bucketred {

// FNV-1a: the standard hash may differ between hosts.
Rendezvous::Rendezvous(std::string_view name, int ranks) : word_(0xcbf29ce484222325) {
  for (const char letter : name) word_ = (word_ ^ static_cast<uint8_t>(letter)) * 0x100000001b3;
  word_ = word_ << 24 | static_cast<uint64_t>(ranks);
}

Rendezvous Rendezvous::of_batch() {
  Rendezvous batch;
  batch.word_ = kBatch;
  return batch;
}

Negotiation::Negotiation(Barrier barrier, bool is_in_round, size_t tables, size_t units,
                         Requests requests)
    : tables_(tables), words_(1 + (tables + units + 63) / 64), requests_(std::move(requests)) {
  words_[0] = uint64_t{1} << static_cast<int>(barrier);
  if (!is_in_round) words_[0] |= kOutside | (barrier < Barrier::collective ? kOnItsWay : 0);
}

void Negotiation::exchange(ControlChannel& channel) {
  const std::span<uint64_t> theirs = requests_.words();
  const size_t own = words_.size();
  words_.insert(words_.end(), theirs.begin(), theirs.end());
  channel.all_reduce_or({"a gather of sharded weights"}, words_);
  std::ranges::copy(std::span(words_).subspan(own), theirs.begin());
  words_.resize(own);
  const bool will_any_run = (words_[0] & kAwaitsRound) && !is_any_on_its_way();
  if (least() == Barrier::before_foreign && !will_any_run) release(channel);
}

void Negotiation::release(ControlChannel& channel) {
  std::vector<uint64_t> by_rank(channel.size());
  by_rank[channel.rank()] = rendezvous_.word();
  channel.all_reduce_or({"the wait ahead of a collective of yours"}, by_rank);
  std::unordered_map<uint64_t, int> present;
  for (uint64_t word : by_rank) ++present[word];
  const auto is_complete = [&](uint64_t word) {
    return present[word] == Rendezvous::ranks_in(word) && !Rendezvous::is_batch(word);
  };
  const auto is_smaller = [&](uint64_t word) {
    return word != 0 && Rendezvous::ranks_in(word) < Rendezvous::ranks_in(rendezvous_.word());
  };
  is_released_ = is_complete(rendezvous_.word()) || (std::ranges::none_of(by_rank, is_complete) &&
                                                     std::ranges::none_of(by_rank, is_smaller));
}

}  // namespace bucketred
