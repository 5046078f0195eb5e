#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>

#include "comm/transport.h"
#include "core/shard_spec.h"
#include "reducer/nonfinite_flags.h"

namespace bucketred {

class Shard;

// Has Python make a parameter's ShardedGradient. The result is undefined if the wrapper has gone.
using MakeShardedGrad = std::function<at::Tensor(const at::Tensor&, std::shared_ptr<Shard>)>;

// This rank's slice of one parameter's mean gradient. In a round, autograd's threads and the
// ReduceScatterQueue's call it. Between rounds Python does, and only then may it touch the plain
// fields.
//
// [Note: sharded gradients]
// Between rounds, `.grad` holds a ShardedGradient: a tensor of the parameter's shape and no memory,
// which passes elementwise operations on to the slice and refuses the rest. An empty `.grad` would
// let torch's clipping do nothing in silence, and would hide `zero_grad()`. The slice counts for as
// long as that tensor stays there, so every way of clearing a gradient works.
//
// Autograd never meets a ShardedGradient: the shard takes it out first. What a local backward then
// adds is whole, and the shard keeps it for the next round.
class Shard final : public SlotState, public std::enable_shared_from_this<Shard> {
 public:
  Shard(at::Tensor parameter, ShardSpec cut, int rank);

  const at::Tensor& parameter() const { return parameter_; }
  const ShardSpec& cut() const { return cut_; }
  int64_t start() const { return cut_.start(rank_); }
  int64_t stop() const { return cut_.stop(rank_); }

  // Catches up with the parameter. Sums travel in `wire`, and add up in that or their own type,
  // whichever is wider.
  void set_types(at::ScalarType gradient, at::ScalarType wire);
  at::ScalarType wire() const { return wire_; }
  c10::Device device() const { return device_; }

  // Puts the ShardedGradient into `.grad`, if there is a mean.
  void install_grad(const MakeShardedGrad& make_grad);

  // Takes it out of there, or finds that the user has.
  void uninstall_grad();
  void before_accumulate() override { uninstall_grad(); }

  // Frees the slice's memory, unless it holds a mean.
  void trim();

  void clear();

  // Lets go of the parameter for good. The queue can still give zeros for it.
  void retire();
  bool is_current() const { return parameter_.defined(); }

  bool is_held();     // The slice holds a mean, as of the last `uninstall_grad`.
  bool is_in_grad();  // Its ShardedGradient is there.
  bool has_whole_gradient();

  // What this rank has added to the mean, while `.grad` holds the ShardedGradient.
  std::optional<at::Tensor> whole();
  void set_whole(std::optional<at::Tensor> whole);

  // Gives it a mean of zeros, unless it has one.
  void ensure_mean(const MakeShardedGrad& make_grad);

  // A sum is on its way. Returns whether it is to be added to the slice.
  bool expect();

  // The slice as it is stored. The mean is `factor` times that. Between rounds Python may move its
  // data to the host, and the next use brings it back.
  at::Tensor gradient();

  // The mean times `scale`, for the optimizer: made in one pass at `offset` in `room`, whose type
  // it has. It is the slice itself if that comes to the same.
  at::Tensor gradient_in(const at::Tensor& room, int64_t offset, double scale);

  // This rank's slice of the parameter: in its unshard cache, or in its memory if that is
  // contiguous. It is a copy otherwise.
  at::Tensor weights() const;

  // Multiplies the gradient, with no pass over the slice.
  void scale(double by);

  // For changing the gradient: the slice with `factor` applied, and the whole part, if any.
  std::pair<at::Tensor, std::optional<at::Tensor>> edit();

  Index index = 0;
  double factor = 1;  // Clipping and unscaling only set this, and the optimizer's cast applies it.
  std::optional<double> squares;  // Their sum over the stored slice, if that is known.
  bool is_kept = false;  // Assigning `.grad` does not drop the mean: the ShardedGradient returns.

 private:
  const at::Tensor& storage();
  void apply_factor();
  void drop();
  bool is_grad_ours();

  const ShardSpec cut_;
  const int rank_;
  at::Tensor parameter_;
  at::ScalarType type_ = at::kFloat, wire_ = at::kFloat;
  c10::Device device_;

  std::mutex mutex_;
  at::Tensor slice_;  // Its memory outlasts a mean, for the next.
  at::Tensor sharded_grad_;
  at::Tensor whole_;  // From local backwards, while `.grad` holds the ShardedGradient.
  bool is_held_ = false;
  bool is_installed_ = false;
};

// A sharded wrapper, as the ReduceScatterQueue and the optimizer's step see it.
struct ParamGroup {
  Transport& transport;
  NonfiniteFlags& nonfinite;
  int64_t cap;  // In bytes.
  bool overlap;
  MakeShardedGrad make_grad;
  bool is_cast = false;
  std::vector<std::shared_ptr<Shard>> shards = {};  // By Index.
  std::vector<c10::Device> devices = {};            // Theirs, but for the CPU.

  // The queue's account of the round.
  std::vector<bool> was_held = {}, was_sent = {}, was_late = {};  // By Index.
  int64_t buckets = 0, early_buckets = 0, bytes = 0, bytes_resent = 0;
  double seconds_held_up = 0;
  bool was_held_for_other_group = false;
  bool has_stalled = false;

  // How to lay out buckets of this type.
  std::vector<Shares> lay_out(std::span<const ShardSpec> cuts, at::ScalarType type) const;
};

}  // namespace bucketred
