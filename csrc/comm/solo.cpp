#include "comm/solo.h"

#include <ATen/ops/empty.h>

namespace bucketred {
namespace {

class SoloChannel final : public ControlChannel {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void raw_or(std::span<uint64_t>) override {}
};

class SoloTransport final : public Transport {
 public:
  ControlChannel& channel() override { return channel_; }

  at::Tensor allocate(int64_t numel, at::ScalarType type, c10::Device device) override {
    return at::empty({numel}, at::TensorOptions(device).dtype(type));
  }

  bool is_ordered(c10::Device) override { return false; }

  std::unique_ptr<Work> sum(const at::Tensor&, const Term&) override {
    return std::make_unique<CompletedWork>();
  }

  std::unique_ptr<Work> scatter(const at::Tensor& all, const at::Tensor& mine) override {
    return gather(all, mine);
  }

  std::unique_ptr<Work> broadcast(const at::Tensor&, int) override {
    return std::make_unique<CompletedWork>();
  }

  std::unique_ptr<Work> gather(const at::Tensor& mine, const at::Tensor& all) override {
    all.copy_(mine);
    return std::make_unique<CompletedWork>();
  }

 private:
  SoloChannel channel_;
};

}  // namespace

std::unique_ptr<Transport> make_solo_transport() { return std::make_unique<SoloTransport>(); }

}  // namespace bucketred
