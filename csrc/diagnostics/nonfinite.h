#pragma once

#include "reducer/engine.h"

namespace bucketred {

// For `find_nonfinite`: says where a NaN or an infinity was before the sum. All ranks get the same
// warning, for the first of each run of rounds that have one. Used under the group's lock.
class NonfiniteSearch final : public RoundObserver {
 public:
  explicit NonfiniteSearch(const EngineContext& context) : context_(context) {
    context.nonfinite.enable();
  }

  void on_reduced() override {
    ControlChannel& channel = context_.transport.channel();
    const std::vector<const Slot*> slots = context_.nonfinite.flagged(context_.slot_table);
    std::string mine = slots.empty() ? "" : slots.front()->name();
    if (slots.size() > 1) mine += c10::str(", and then of ", slots.size() - 1, " more");
    uint64_t words[] = {!mine.empty(), was_found_};  // A replacement has not seen the last round.
    channel.all_reduce_or({"the search for non-finite gradients"}, words);
    was_found_ = words[0];
    if (!words[0] || words[1]) return;

    constexpr size_t kShown = 4;
    std::string places;
    std::vector<int> rest;
    size_t shown = 0;
    for (const Answer& answer :
         all_gather_bytes_by_label(channel, {"the report of non-finite gradients"}, mine)) {
      if (answer.text.empty()) continue;
      if (++shown > kShown) {
        rest.insert(rest.end(), answer.ranks.begin(), answer.ranks.end());
      } else {
        places += c10::str(shown > 1 ? "; " : "", "on ", name_ranks(answer.ranks),
                           " in the gradient of ", answer.text);
      }
    }
    std::ranges::sort(rest);
    if (!rest.empty()) places += "; and on " + name_ranks(rest);
    context_.warnings.push_back(c10::str(
        "A NaN or infinity first appeared in round ", rounds_ + 1, ", before the sum: ", places,
        ". Look at the batch there, and at what lies between that parameter and the "
        "loss. Under a loss scale, an occasional one is normal."));
  }

  void on_round_end(const RoundRecord&) override { ++rounds_; }

 private:
  const EngineContext& context_;
  int64_t rounds_ = 0;
  bool was_found_ = false;  // In the last round, on any rank.
};

}  // namespace bucketred
