#include "comm/transport.h"

#include <ATen/ops/empty.h>

#include "comm/sliced_bucket.h"

namespace bucketred {
namespace {

class SoloTransport final : public Transport, private ControlChannel {
 public:
  ControlChannel& channel() override { return *this; }
  bool is_ordered(c10::Device) override { return false; }

  Work all_reduce(const at::Tensor&, const SumOptions&) override { return {}; }
  Work reduce_scatter(const at::Tensor& all, const at::Tensor& mine) override {
    return all_gather(all, mine);
  }
  Work all_gather(const at::Tensor& mine, const at::Tensor& all) override {
    all.copy_(mine);
    return {};
  }
  Work broadcast(const at::Tensor&, int) override { return {}; }
  Work all_to_all(const at::Tensor& input, at::IntArrayRef input_sizes, const at::Tensor& output,
                  at::IntArrayRef output_sizes) override {
    return all_gather(split_by_rank(input, input_sizes)[0], split_by_rank(output, output_sizes)[0]);
  }

 private:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void raw_or(std::span<uint64_t>) override {}
};

}  // namespace

std::unique_ptr<Transport> make_solo_transport() { return std::make_unique<SoloTransport>(); }

at::Tensor Transport::allocate(int64_t numel, at::ScalarType type, c10::Device device) {
  return at::empty({numel}, at::TensorOptions(device).dtype(type));
}

Work Transport::reduce_scatter_slices(ReduceScatterBucket& bucket) {
  bucket.pack(*this, /*may_skip=*/nullptr);
  bucket.drop_wholes();
  return reduce_scatter(bucket.buffer, bucket.share(rank()));
}

Work Transport::all_gather_slices(SlicedBucket bucket) {
  const int self = rank();
  bucket.packer(bucket.buffer, [=](const Run& run) { return run.rank == self; }).pack();
  Work work = all_gather(bucket.share(self), bucket.buffer);
  return std::move(work).then([self, bucket = std::move(bucket)] {
    bucket.packer(bucket.buffer, [=](const Run& run) { return run.rank != self; }).unpack();
  });
}

std::vector<at::Tensor> Transport::split_by_rank(const at::Tensor& flat, at::IntArrayRef sizes) {
  TORCH_CHECK(std::ssize(sizes) == size(), "An all-to-all needs one size for each rank.");
  return flat.split_with_sizes(sizes);
}

}  // namespace bucketred
