#include "core/launch_order.h"

#include <algorithm>

namespace bucketred {
namespace {

constexpr size_t kMaxPatterns = 256;

bool contains(const std::vector<WrapperId>& ids, WrapperId id) {
  return std::ranges::find(ids, id) != ids.end();
}

}  // namespace

void LaunchOrder::add(WrapperId id) { predicted_.push_back(id); }

void LaunchOrder::remove(WrapperId id) {
  std::erase(predicted_, id);
  last_two_ = {};
  followed_by_.clear();
}

std::vector<WrapperId> LaunchOrder::resolve(const std::vector<WrapperId>& touched) {
  std::vector<WrapperId> order = predicted_;
  std::erase_if(order, [&](WrapperId id) { return !contains(touched, id); });

  if (followed_by_.size() >= kMaxPatterns) followed_by_.clear();
  followed_by_[last_two_] = touched;
  last_two_ = {std::move(last_two_.second), touched};
  const auto known = followed_by_.find(last_two_);
  Round next = known == followed_by_.end() ? touched : known->second;
  for (WrapperId id : predicted_) {
    if (!contains(next, id)) next.push_back(id);
  }
  predicted_ = std::move(next);
  return order;
}

}  // namespace bucketred
