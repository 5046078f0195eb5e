#pragma once

#include "comm/sliced_bucket.h"
#include "shard/shard.h"

namespace bucketred {

// One reduce-scatter, from whole gradients to the ranks' slices. One thread at a time may use it.
class Scatter {
 public:
  struct Member {
    std::shared_ptr<Shard> shard;
    at::Tensor gradient;  // Plain and contiguous, or undefined for zeros.
    bool adds;            // To what the slice holds.
  };

  Scatter(ParamGroup& param_group, Shares shares, std::span<const Member> members);
  Scatter(const Scatter&) = delete;

  c10::Device device() const { return bucket_.device; }

  // Packs the gradients and sends. If it throws no PeerLost, it has sent nothing.
  void launch(bool is_early);

  // All ranks must wait in the same order.
  void wait();

  // Writes the means to the slices. Call it at once after `wait`, or not at all.
  void deliver();

  void drop_gradients() { bucket_.drop_wholes(); }

 private:
  ParamGroup& param_group_;
  int64_t number_ = 0;           // Among this round's.
  std::vector<Member> members_;  // Their gradients are in the bucket.
  ReduceScatterBucket bucket_;
  Work work_;
};

}  // namespace bucketred
