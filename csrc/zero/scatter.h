#pragma once

#include "reducer/scaling.h"
#include "zero/shard.h"

namespace bucketred {

// One bucket of whole gradients on its way to the ranks' slices.
class Scatter {
 public:
  struct Member {
    std::shared_ptr<Shard> shard;
    at::Tensor gradient;  // Plain and contiguous, or undefined for zeros.
    bool adds;            // To what the slice holds.
  };

  Scatter(Lane& lane, Shares shares, std::span<const Member> members);

  c10::Device device() const { return members_.front().shard->device(); }

  // Packs the gradients, lets go of them, and sends. If it throws no PeerLost, it has sent nothing.
  void launch(bool is_early);

  // The second may be left out.
  void wait() { flight_->wait(); }
  void deliver();

  void drop_gradients();

 private:
  Lane& lane_;
  Shares shares_;
  std::vector<Member> members_;
  Scaling scaling_;
  at::Tensor mine_;
  std::unique_ptr<Flight> flight_;
};

}  // namespace bucketred
