#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

namespace bucketred {

// A wrapper's number in its group, in order of construction: the same on every rank.
using WrapperId = uint32_t;

// The order in which the wrappers of a group launch their buckets on their one communicator.
//
// Until the ledger, no rank knows which wrappers a round covers. So all hold the same prediction,
// and a rank launches along it only as far as it has touched every wrapper itself. What any rank
// has launched is then a prefix of the prediction with the untouched wrappers struck out, which is
// the final order. A wrong prediction delays launches, and never sends a byte too many.
//
// It is used under the group's lock.
class LaunchOrder {
 public:
  void add(WrapperId id) { predicted_.push_back(id); }

  void remove(WrapperId id) {
    std::erase(predicted_, id);
    last_two_ = {};
    followed_by_.clear();
  }

  // Every wrapper, those expected in the next round first.
  const std::vector<WrapperId>& predicted() const { return predicted_; }

  // Takes the wrappers that the ledger lists, in the order in which they finished backward. Returns
  // them in this round's launch order, and predicts the next round.
  std::vector<WrapperId> resolve(const std::vector<WrapperId>& touched) {
    std::vector<WrapperId> order = predicted_;
    std::erase_if(order, [&](WrapperId id) { return std::ranges::count(touched, id) == 0; });

    if (followed_by_.size() >= kMaxPatterns) followed_by_.clear();
    followed_by_[last_two_] = touched;
    last_two_ = {std::move(last_two_.second), touched};
    const auto known = followed_by_.find(last_two_);
    Round next = known == followed_by_.end() ? touched : known->second;
    for (WrapperId id : predicted_) {
      if (std::ranges::count(next, id) == 0) next.push_back(id);
    }
    predicted_ = std::move(next);
    return order;
  }

 private:
  using Round = std::vector<WrapperId>;
  static constexpr size_t kMaxPatterns = 256;

  std::vector<WrapperId> predicted_;
  std::pair<Round, Round> last_two_;
  std::map<std::pair<Round, Round>, Round> followed_by_;
};

}  // namespace bucketred
