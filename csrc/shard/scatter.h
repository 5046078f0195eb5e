#pragma once

#include "reducer/scaling.h"
#include "shard/shard.h"

namespace bucketred {

// One bucket of whole gradients on its way to the ranks' slices.
class Scatter {
 public:
  struct Member {
    std::shared_ptr<Shard> shard;
    at::Tensor gradient;  // Plain and contiguous, or undefined for zeros.
    bool adds;            // To what the slice holds.
  };

  Scatter(ParamGroup& param_group, Shares shares, std::span<const Member> members);

  c10::Device device() const { return members_.front().shard->device(); }

  // Packs the gradients and sends. If it throws no PeerLost, it has sent nothing.
  void launch(bool is_early);

  // All ranks must wait in the same order. The second follows at once, or is left out.
  void wait();
  void deliver();

  void drop_gradients();

 private:
  at::Tensor allocate(int shares) const;
  at::Tensor share_of(int rank) const;
  void pack();

  std::unique_ptr<Work> send_in_pairs();

  // The gradient of a run that is used where it lies, and so is not in the bucket. Or null.
  const at::Tensor* unpacked(const Run& run) const;

  // Without collectives, each rank makes its own sums.
  void add_up(const Run& run, void* target) const;

  ParamGroup& param_group_;
  int64_t number_ = 0;  // Among this round's.
  Shares shares_;
  std::vector<Member> members_;
  Transport::Reach reach_;
  Scaling scaling_;
  at::Tensor all_, mine_;
  std::vector<at::Tensor> terms_;  // For those, each rank's term of this rank's share.
  std::unique_ptr<Work> flight_;
};

}  // namespace bucketred
