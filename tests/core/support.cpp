#include "support.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <numeric>
#include <thread>

#include "core/error.h"

namespace bucketred::testing {
namespace {

// Where the ranks meet. All threads touch it.
class Hub {
 public:
  explicit Hub(int size) : size_(size) {}

  int size() const { return size_; }

  void raw_or(std::span<uint64_t> words) {
    std::unique_lock lock(mutex_);
    CHECK(!has_lost_a_rank_);
    if (waiting_ == 0) gathered_.assign(words.size(), 0);
    CHECK(words.size() == gathered_.size() ||
          std::max(words.size(), gathered_.size()) <= ControlChannel::kFrameWords);
    gathered_.resize(std::max(words.size(), gathered_.size()));
    for (size_t i = 0; i < words.size(); ++i) gathered_[i] |= words[i];
    if (++waiting_ == size_) {
      merged_.swap(gathered_);
      waiting_ = 0;
      ++merges_;
      completed_.notify_all();
    } else {
      completed_.wait(lock, [this, before = merges_] { return merges_ != before; });
    }
    std::copy_n(merged_.begin(), words.size(), words.begin());
  }

  void leave() {
    const std::lock_guard lock(mutex_);
    CHECK_EQ(waiting_, 0);
    has_lost_a_rank_ = true;
  }

 private:
  const int size_;
  std::mutex mutex_;
  std::condition_variable completed_;
  std::vector<uint64_t> gathered_, merged_;
  int waiting_ = 0;
  uint64_t merges_ = 0;
  bool has_lost_a_rank_ = false;
};

class HubChannel : public ControlChannel {
 public:
  HubChannel(Hub& hub, int rank) : hub_(hub), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return hub_.size(); }
  void raw_or(std::span<uint64_t> words) override { hub_.raw_or(words); }

 private:
  Hub& hub_;
  int rank_;
};

}  // namespace

void run_ranks(int size, const std::function<void(ControlChannel&)>& body) {
  Hub hub(size);
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      HubChannel channel(hub, rank);
      body(channel);
      hub.leave();
    });
  }
  for (std::thread& thread : threads) thread.join();
}

Indices first(size_t count) {
  Indices indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

Descriptor parameter(std::string name, std::vector<int64_t> shape) {
  Descriptor descriptor;
  descriptor.name = std::move(name);
  descriptor.shape = std::move(shape);
  descriptor.dtype = "float32";
  descriptor.layout = "strided";
  descriptor.device = "cpu";
  descriptor.wire_type = 6;
  descriptor.wire_bytes = 4;
  for (Index dim : first(descriptor.shape.size())) descriptor.order.push_back(dim);
  descriptor.trainable = true;
  return descriptor;
}

std::vector<RosterEntry> parameters(size_t count, int64_t numel) {
  std::vector<RosterEntry> all;
  for (Index index : first(count)) all.push_back({parameter(std::to_string(index), {numel})});
  return all;
}

std::vector<Indices> members_of(const Plan& plan) {
  std::vector<Indices> buckets;
  for (const BucketPlan& bucket : plan.buckets) {
    Indices& members = buckets.emplace_back();
    for (const Member& member : bucket.members) members.push_back(member.index);
  }
  return buckets;
}

std::optional<std::string> mismatch_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    CHECK(error.kind() == Error::Kind::mismatch);
    return error.what();
  }
  return std::nullopt;
}

}  // namespace bucketred::testing
