#pragma once

#include <bit>

#include "comm/transport.h"
#include "core/plan.h"
#include "kernels/pack.h"

namespace bucketred {

// Where the division by the number of ranks happens: in packing, in the sum, and in unpacking.
struct Scaling {
  // See [Note: fp16 means]. Other types have the range to divide first, which saves a pass.
  static Scaling around_sum(at::ScalarType wire, int divisor) {
    const bool is_half = c10::toRealValueType(wire) == at::kHalf;
    const double first = is_half ? std::bit_ceil(static_cast<unsigned>(divisor)) : divisor;
    return {1 / first, 1, first / divisor};
  }

  // A fused sum adds in fp32 at least, and rounds the mean once. But a gradient that is cast may
  // fit its new type only once it is divided.
  static Scaling of(bool has_fused_sum, bool is_cast, at::ScalarType wire, int divisor) {
    return has_fused_sum && !is_cast ? Scaling{1, 1.0 / divisor, 1} : around_sum(wire, divisor);
  }

  double before = 1, during = 1, after = 1;
};

// For `find_nonfinite`: receives a flag for each packed piece, raised by a NaN or an infinity, and
// the `owner` that the piece was added with.
class FlagSink {
 public:
  virtual ~FlagSink() = default;
  virtual void add(at::Tensor flags, std::vector<const void*> owners) = 0;
};

// A flat buffer, and a list of tensors with their places in it. Every collective's data takes this
// path: add the tensors, `pack`, launch, and chain `unpack` to the Work. `all_reduce_mean` shows
// it.
//
// It refers to the tensors that are added, which must stay where they are. Its passes go on the
// current stream, and tell the allocator so. One thread at a time may use it.
class Packer {
 public:
  explicit Packer(at::Tensor buffer, Scaling scaling = {}, FlagSink* flag_sink = nullptr,
                  kernels::Launcher launcher = kernels::Launcher::automatic)
      : buffer_(std::move(buffer)), scaling_(scaling), flag_sink_(flag_sink), launcher_(launcher) {}

  const at::Tensor& buffer() const { return buffer_; }
  static at::IntArrayRef row_major(int64_t dims);

  // A whole tensor, whose dimensions lie in `order` in the buffer. For packing, it may be undefined
  // for zeros, or sparse, which costs a dense copy until `clear`.
  void add(const at::Tensor& tensor, Extent place, at::IntArrayRef order,
           const void* owner = nullptr);

  // A whole tensor in row-major order, after the last one that was added.
  void append(const at::Tensor& tensor);

  // The elements of a contiguous tensor from `start` on.
  void add_run(const at::Tensor& tensor, int64_t start, Extent place, const void* owner = nullptr);

  void add_zeros(Extent place);
  void add_padding(const BucketPlan& plan);  // Or its gaps would carry garbage into a sum.
  void clear();

  // Each is one pass over all that has been added, and scales and casts on the way.
  void pack() const;
  void unpack(kernels::Mode mode = kernels::Mode::unpack) const;

  Work all_reduce(Transport& transport) const {
    return transport.all_reduce(buffer_, {scaling_.during});
  }

  // Packs on `source`, launches, and chains the unpacking on the other ranks. It takes appended
  // tensors of the buffer's type, whatever that is, keeps their bits and bumps no version.
  // `inspect` is shown each one's number and new value before that is written.
  using Inspector = std::function<void(size_t, const at::Tensor&)>;
  Work broadcast(Transport& transport, int source, Inspector inspect = nullptr) const;

 private:
  void push(const kernels::Piece& piece, const void* owner);
  void record_stream() const;
  at::Tensor place_of(const kernels::Piece& piece) const;
  void copy_out(const Inspector& inspect) const;

  at::Tensor buffer_;
  Scaling scaling_;
  FlagSink* flag_sink_;
  kernels::Launcher launcher_;
  c10::SmallVector<kernels::Piece, 8> pieces_;
  std::vector<const void*> owners_;  // By piece, if there is a flag sink.
  std::vector<std::shared_ptr<const at::Tensor>> densified_;
};

// Replaces each of one or more dense tensors, of one floating type and on one device, with its sum
// over the ranks divided by `divisor`. If it throws no PeerLost, it has sent nothing.
Work all_reduce_mean(Transport& transport, std::vector<at::Tensor> tensors, int divisor);

}  // namespace bucketred
