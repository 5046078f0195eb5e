#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "core/control_channel.h"
#include "core/descriptor.h"

namespace bucketred {

// One wrapper's part of the ledger: a view, valid for as long as the ledger is. Before the
// exchange a bit means "on this rank", and after it "on some rank".
class Section {
 public:
  enum class Flag {
    touched,             // The round reduces this wrapper.
    absent,              // The rank did not know that it is touched, so its marks are missing.
    closed,              // The wrapper was deleted.
    changed,             // Its descriptors are no longer those that the roster was drawn from.
    parameters_changed,  // A parameter's descriptor has changed, so the plan is void.
    disordered,          // Gradients arrived far from plan order.
    has_backward,        // A backward on this rank has begun the round for it.
    news,                // The rank has seen what no RankBreakdown has told. See [Note: news].
    breakdown,           // A RankBreakdown is to follow.
    timed,               // The ranks are to compare their Waits.
    allocates,           // Putting the means in place takes memory, so a MemoryCheck follows.
  };

  enum class Mark {
    packed,  // The parameter's gradient went into its bucket.
    dense,   // A dense gradient is left over: it came late, or is outside the plan.
    sparse,  // A sparse one is.

    // For the Journal, under any engine.
    given,     // It has a gradient that is new.
    lacked,    // It is trainable, and has none.
    repeated,  // It arrived several times.
    late,      // It arrived after it was sent.

    // Sharding has no leftovers. It says whether a slice of an earlier mean was there to add to.
    kept = dense,
    cleared = sparse,
  };

  void set(Flag flag, bool value = true) { words_[0] |= uint64_t{value} << static_cast<int>(flag); }
  bool has(Flag flag) const { return words_[0] >> static_cast<int>(flag) & 1; }

  void set(Mark mark, Index index) { words_[word(mark, index)] |= uint64_t{1} << index % 64; }
  bool has(Mark mark, Index index) const { return words_[word(mark, index)] >> index % 64 & 1; }

  bool any(Mark mark) const {
    for (size_t at = word(mark, 0); at < words_.size(); at += kMarks) {
      if (words_[at] != 0) return true;
    }
    return false;
  }

  bool is_used(Index index) const {
    return has(Mark::packed, index) || has(Mark::dense, index) || has(Mark::sparse, index);
  }

  // How many other wrappers had their last arrival before this one's. Merges to the maximum.
  void set_finish_order(size_t order) { words_[1] |= uint64_t{1} << std::min<size_t>(order, 63); }
  int finish_order() const { return static_cast<int>(std::bit_width(words_[1] >> 1)); }

  // Words that Python sends along, and that mean nothing to the reducer. They merge by OR too.
  using Payload = std::array<uint64_t, 4>;
  void set_payload(const Payload& payload) { std::ranges::copy(payload, &words_[kPayload]); }

  Payload payload() const {
    Payload payload;
    std::copy_n(&words_[kPayload], payload.size(), payload.begin());
    return payload;
  }

 private:
  friend class Ledger;
  static constexpr size_t kPayload = 2, kHeader = kPayload + std::tuple_size_v<Payload>, kMarks = 7;

  explicit Section(std::span<uint64_t> words) : words_(words) {}

  static size_t word(Mark mark, Index index) {
    return kHeader + index / 64 * kMarks + static_cast<size_t>(mark);
  }

  std::span<uint64_t> words_;
};

// The record that ranks exchange at the end of a round: seven bits a parameter and a few flags.
// It merges by OR, so its size does not grow with the number of ranks. One thread uses it.
class Ledger {
 public:
  enum class Flag {
    failed,               // Backward raised, or the user voided the step.
    saw_foreign_ordered,  // Another ordered communicator was used during backward.
    accumulating,         // These four are the rank's Progress.
    final,
    checkpointing,
    between_steps,
    join_requested,  // A replacement waits to be let in.

    // See [Note: notices].
    in_backward,  // A rank has yet to write its ledger, so the exchange must be repeated.
    launching,    // Such a rank launches the next wrapper of the LaunchOrder.
  };

  // Takes the number of parameters of each wrapper.
  explicit Ledger(std::span<const size_t> sizes) : starts_{1} {
    for (size_t size : sizes) {
      starts_.push_back(starts_.back() + Section::kHeader + (size + 63) / 64 * Section::kMarks);
    }
    words_.resize(starts_.back());
  }

  void set(Flag flag, bool value = true) { words_[0] |= uint64_t{value} << static_cast<int>(flag); }
  bool has(Flag flag) const { return words_[0] >> static_cast<int>(flag) & 1; }

  Section section(size_t number) {
    return Section({words_.data() + starts_[number], words_.data() + starts_[number + 1]});
  }

  void exchange(ControlChannel& channel) {
    channel.all_reduce_or({"a round of gradients (backward, reduce() or the like)"}, words_);
  }

 private:
  std::vector<size_t> starts_;
  std::vector<uint64_t> words_;
};

}  // namespace bucketred
