#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "comm/work.h"
#include "core/control_channel.h"

namespace bucketred {

struct SlicedBucket;
struct ReduceScatterBucket;

// A run of a flat tensor's elements.
struct Extent {
  int64_t offset;
  int64_t numel;
};

// What a transport with `has_fused_sum` does in the same pass as the sum.
struct SumOptions {
  double scale = 1;

  // These count as zeros, whatever they hold. What all ranks list here may stay as it is.
  std::vector<Extent> zeros = {};

  // If defined, this rank's values are read from here, and the tensor only receives the sum. It has
  // the tensor's size and type, and stays as it is outside `zeros`.
  at::Tensor input = {};
};

// The memory of a transport that has been destroyed. It takes long to free, on any thread.
class RetiredMemory {
 public:
  virtual ~RetiredMemory() = default;

  // Whether some other process, such as a frozen one, may still finish a collective in it.
  virtual bool can_be_written() const = 0;
};

// How the ranks of a group reach each other. Collectives match by the order of their launch. On a
// device, they start after the work that is on the current stream. A failure is a PeerLost.
//
// One thread at a time may use the channel, and one may launch. Any thread may allocate or wait. A
// new transport needs only the pure virtual methods. The others have defaults that build on those.
class Transport {
 public:
  virtual ~Transport() = default;

  // Independent of the collectives below: it may be used while any number of them are in flight.
  virtual ControlChannel& channel() = 0;
  int rank() { return channel().rank(); }
  int size() { return channel().size(); }

  // This rank will finish nothing more. Ends its waits, and tells the others.
  virtual void abort() {}

  // Whether collectives on this device run one at a time with those of other communicators, as
  // NCCL's may. Ranks must then launch all of them, ours and the user's, in one order.
  virtual bool is_ordered(c10::Device device) = 0;

  // Whether `all_reduce` on this device takes SumOptions. They then cost nothing, and spare a pass.
  virtual bool has_fused_sum(c10::Device) const { return false; }

  // Uninitialised memory that collectives can use as it is, aligned to at least kAlignment.
  virtual at::Tensor allocate(int64_t numel, at::ScalarType type, c10::Device device);

  // Whether collectives can use this flat tensor too, wherever it came from.
  virtual bool can_use(const at::Tensor&) const { return true; }

  // What to keep when the transport is destroyed. Null if nothing outlasts it.
  virtual std::shared_ptr<RetiredMemory> retire() { return nullptr; }

  // Whether no other process can write any more to memory from the transports before this one.
  virtual bool can_reuse_retired_memory() const { return false; }

  // Collectives on flat tensors from `allocate`. `all` has an equal share for each rank, of the
  // size of `mine`, which may be this rank's share of it.
  virtual Work all_reduce(const at::Tensor& tensor, const SumOptions& options = {}) = 0;
  virtual Work reduce_scatter(const at::Tensor& all, const at::Tensor& mine) = 0;
  virtual Work all_gather(const at::Tensor& mine, const at::Tensor& all) = 0;
  virtual Work broadcast(const at::Tensor& tensor, int source) = 0;

  // Each tensor is cut into one part for each rank, of the given numbers of elements, which may be
  // zero. Part r of `input` goes to rank r, and part r of `output` comes from there. The two must
  // not overlap, and both ends of each part must agree on its size.
  virtual Work all_to_all(const at::Tensor& input, at::IntArrayRef input_sizes,
                          const at::Tensor& output, at::IntArrayRef output_sizes) = 0;

  // Collectives on the slices of whole tensors, which may lie in any memory. The transport decides
  // what to stage in the bucket's buffer: by default all of it, for the flat collectives. A wait
  // may use the channel, so all ranks must wait in one order, and never beside another use of it.

  // `bucket` must outlive the work. Call its `unpack` at once after the wait, or not at all. If the
  // launch throws no PeerLost, it has sent nothing, and may be repeated.
  virtual Work reduce_scatter_slices(ReduceScatterBucket& bucket);

  // Fills in the other ranks' slices of each tensor. The caller allocates the buffer.
  virtual Work all_gather_slices(SlicedBucket bucket);

  // What a series of `all_gather_slices` needs, with two in flight at a time.
  struct Staging {
    int shares;      // The size of a buffer.
    size_t buffers;  // How many to use in rotation.
  };
  virtual Staging all_gather_staging(c10::Device) { return {size(), 2}; }

 protected:
  // The parts of an argument of `all_to_all`. Throws if the sizes do not fit.
  std::vector<at::Tensor> split_by_rank(const at::Tensor& flat, at::IntArrayRef sizes);
};

// A transport for one rank alone. Making it involves no other.
std::unique_ptr<Transport> make_solo_transport();

}  // namespace bucketred
