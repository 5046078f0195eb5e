#pragma once

#include <algorithm>
#include <bit>
#include <string_view>
#include <unordered_map>

#include "core/requests.h"

namespace bucketred {

// Names a collective of the user's, alike on all its ranks, and says how many those are.
class Rendezvous {
 public:
  Rendezvous() = default;  // None.
  Rendezvous(std::string_view name, int ranks)
      : word_(digest_text(name) << 24 | static_cast<uint64_t>(ranks)) {}

  // Of sends and receives. It is never complete, since its ranks are not known.
  static Rendezvous of_batch() { return Rendezvous(kBatch); }

  uint64_t word() const { return word_; }
  static bool is_batch(uint64_t word) { return word == kBatch; }
  static int ranks_in(uint64_t word) { return static_cast<int>(word & kRanks); }

 private:
  static constexpr uint64_t kRanks = (1 << 24) - 1;
  static constexpr uint64_t kBatch = 2;  // It counts as a pair, and has no name.

  explicit Rendezvous(uint64_t word) : word_(word) {}

  uint64_t word_ = 0;
};

// What the ranks tell each other to agree on the next gathers and reduce-scatters, where all must
// launch them in one order. See [Note: negotiated order]. One thread at a time uses it.
class Negotiation {
 public:
  // Where a rank waits, until all others are at least as far.
  enum class Barrier { none, before_foreign, end_of_forward, end_of_serving, collective };

  // It takes the number of unit tables, and that of all their units.
  Negotiation(Barrier barrier, bool is_in_round, size_t tables, size_t units, Requests requests)
      : tables_(tables), words_(1 + (tables + units + 63) / 64), requests_(std::move(requests)) {
    words_[0] = uint64_t{1} << static_cast<int>(barrier);
    if (!is_in_round) words_[0] |= kOutside | (barrier < Barrier::collective ? kOnItsWay : 0);
  }

  void keep(size_t table) { set(table); }
  void ask_for(size_t unit) { set(tables_ + unit); }
  void set_rendezvous(Rendezvous rendezvous) { rendezvous_ = rendezvous; }

  // This rank waits only until all are in the round, and then runs on.
  void await_round() { words_[0] |= kAwaitsRound; }

  void exchange(ControlChannel& channel) {
    const std::span<uint64_t> theirs = requests_.words();
    const size_t own = words_.size();
    words_.insert(words_.end(), theirs.begin(), theirs.end());
    channel.all_reduce_or({"a gather of sharded weights"}, words_);
    std::ranges::copy(std::span(words_).subspan(own), theirs.begin());
    words_.resize(own);
    const bool will_any_run = (words_[0] & kAwaitsRound) && !is_any_on_its_way();
    if (least() == Barrier::before_foreign && !will_any_run) release(channel);
  }

  // After the exchange: whether this rank may launch the collective that it waits at. If all
  // ranks of some collective wait at it, only they may. If not, each has ranks in other groups
  // or is a batch of sends and receives, and those with the fewest ranks may.
  bool is_released() const { return is_released_; }

  // After the exchange, the same on all ranks.
  Barrier least() const { return static_cast<Barrier>(std::countr_zero(words_[0])); }
  bool are_all_in_round() const { return !(words_[0] & kOutside); }
  bool is_any_on_its_way() const { return words_[0] & kOnItsWay; }  // To the round.
  bool is_kept(size_t table) const { return has(table); }
  bool is_asked_for(size_t unit) const { return has(tables_ + unit); }
  const Requests& requests() const { return requests_; }

 private:
  static constexpr uint64_t kOutside = 1 << 8, kOnItsWay = 1 << 9, kAwaitsRound = 1 << 10;

  void set(size_t bit) { words_[1 + bit / 64] |= uint64_t{1} << bit % 64; }
  bool has(size_t bit) const { return words_[1 + bit / 64] >> bit % 64 & 1; }

  void release(ControlChannel& channel) {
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

  size_t tables_;
  std::vector<uint64_t> words_;
  Requests requests_;
  Rendezvous rendezvous_;
  bool is_released_ = false;
};

}  // namespace bucketred
