#pragma once

#include <list>
#include <map>

#include "comm/sliced_bucket.h"
#include "shard/shard.h"

namespace bucketred {

// Whole gradients by parameter, numbered through all parameter groups of a group.
using Gradients = std::map<size_t, at::Tensor>;

// Adds out of place: a gradient may share its memory with another.
void add_gradient(Gradients& gradients, size_t number, at::Tensor gradient);

// The reduce-scatters that the ranks have agreed on, until their means are in the shards. One
// thread at a time may use it.
class Backlog {
 public:
  // Takes the gradients that are `due` out of `held`.
  void add(std::span<ParamGroup* const> param_groups, std::span<const size_t> due, Gradients& held);

  // Launches all. On a device the last few stay in flight, so that backward need not wait for it.
  void launch(bool is_early);

  // Waits for all but the newest few, and writes their means to the shards.
  void finish(size_t but_for = 0);

  // From now on this rank gives zeros and keeps no sums.
  void void_round();

  // An error that has voided the round. This rank has kept in step with the others all the same.
  std::exception_ptr take_error() { return std::exchange(error_, nullptr); }

  // Voids the round if `action` throws anything but a PeerLost, and returns whether it did not.
  bool attempt(c10::function_ref<void()> action);

 private:
  struct Member {
    std::shared_ptr<Shard> shard;
    at::Tensor gradient;  // Plain and contiguous, or undefined for zeros.
    bool adds;            // To what the shard holds.
  };

  struct Scatter {
    ParamGroup* param_group;
    ReduceScatterBucket bucket;
    std::vector<Member> members = {};  // Their gradients have moved to the bucket.
    int64_t number = 0;                // Among this round's.
    Work work = {};
  };

  void add_kind(ParamGroup& param_group, const std::vector<Member>& members);

  std::list<Scatter> waiting_, in_flight_;  // A transport refers to the bucket that it is sending.
  bool is_void_ = false;
  std::exception_ptr error_;
};

}  // namespace bucketred
