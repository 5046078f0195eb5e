#include "transport/pair_sums.h"

#include <ATen/ops/empty.h>

#include <future>

#include "kernels/pack.h"
#include "kernels/sum.h"

namespace bucketred {
namespace {

class Promised final : public Flight {
 public:
  explicit Promised(std::future<void> future) : future_(std::move(future)) {}

  void wait() override {
    if (future_.valid()) future_.get();
  }

 private:
  std::future<void> future_;
};

}  // namespace

std::unique_ptr<Flight> PairSums::launch(const at::Tensor& flat) {
  const auto promise = std::make_shared<std::promise<void>>();
  auto flight = std::make_unique<Promised>(promise->get_future());
  worker_.post([this, promise, flat] {
    try {
      run(flat);
      promise->set_value();
    } catch (...) {
      promise->set_exception(std::current_exception());
    }
  });
  return flight;
}

void PairSums::run(const at::Tensor& flat) {
  constexpr int kTermsTag = 1, kSumsTag = 2;
  constexpr int64_t kUnit = 4096;  // Fewer bytes are not worth a message.
  const int rank = wire_->rank(), size = wire_->size();
  const at::Tensor bytes = flat.view(at::kByte);
  const int64_t share = (bytes.numel() + size * kUnit - 1) / (size * kUnit) * kUnit;
  const auto share_of = [&](int owner) {
    return bytes.slice(0, owner * share, (owner + 1) * share);
  };
  if (!inbox_.defined() || inbox_.numel() < share * (size - 1)) {
    inbox_ = at::empty({share * (size - 1)}, at::kByte);
  }

  const at::Tensor mine = share_of(rank);
  Messages theirs(size), terms(size), sum(size);
  std::vector<kernels::Addend> addends;
  for (int other = 0; other < size; ++other) {
    const at::Tensor term =
        other == rank ? mine : inbox_.narrow(0, (other - (other > rank)) * share, mine.numel());
    addends.push_back({term.const_data_ptr(), 1});
    if (const at::Tensor part = share_of(other); part.numel() > 0) theirs[other] = {part};
    if (mine.numel() == 0) continue;
    terms[other] = {term};
    sum[other] = {mine};
  }
  wire_->exchange(theirs, terms, kTermsTag)->wait();
  void* const targets[] = {mine.data_ptr()};
  if (mine.numel() > 0)
    kernels::sum(kernels::type_of(flat).value(), addends, targets, mine.numel());
  wire_->exchange(sum, theirs, kSumsTag)->wait();
}

}  // namespace bucketred
