#include "transport/pair_sums.h"

#include <ATen/ops/empty.h>

#include <cstring>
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

std::unique_ptr<Flight> PairSums::launch(const at::Tensor& flat, const Term& term) {
  const auto promise = std::make_shared<std::promise<void>>();
  auto flight = std::make_unique<Promised>(promise->get_future());
  worker_.post([this, promise, flat, term] {
    try {
      if (flat.numel() > 0) run(flat, term);
      promise->set_value();
    } catch (...) {
      promise->set_exception(std::current_exception());
    }
  });
  return flight;
}

void PairSums::run(const at::Tensor& flat, const Term& term) {
  constexpr int kTermsTag = 1, kSumsTag = 2;
  constexpr int64_t kUnit = 4096;  // Fewer bytes are not worth a message.
  const int rank = wire_->rank(), size = wire_->size();
  const at::Tensor output = flat.view(at::kByte);
  const at::Tensor input = term.source.defined() ? term.source.view(at::kByte) : output;
  for (const auto [offset, numel] : term.blanks) {
    const int64_t width = flat.element_size();
    std::memset(input.data_ptr<uint8_t>() + offset * width, 0, numel * width);
  }
  const int64_t share = (output.numel() + size * kUnit - 1) / (size * kUnit) * kUnit;
  const auto share_of = [&](const at::Tensor& bytes, int owner) {
    return bytes.slice(0, owner * share, (owner + 1) * share);
  };
  if (!inbox_.defined() || inbox_.numel() < share * (size - 1)) {
    inbox_ = at::empty({share * (size - 1)}, at::kByte);
  }

  const at::Tensor mine = share_of(output, rank);
  Messages terms_out(size), terms_in(size), sums_out(size), sums_in(size);
  std::vector<kernels::Addend> addends;
  for (int other = 0; other < size; ++other) {
    if (const at::Tensor theirs = share_of(output, other); theirs.numel() > 0) {
      terms_out[other] = {share_of(input, other)};
      sums_in[other] = {theirs};
    }
    if (mine.numel() == 0) continue;
    const int64_t place = (other - (other > rank)) * share;
    terms_in[other] = {other == rank ? share_of(input, rank)
                                     : inbox_.narrow(0, place, mine.numel())};
    sums_out[other] = {mine};
    addends.push_back({terms_in[other][0].const_data_ptr(), term.scale});
  }
  wire_->exchange(terms_out, terms_in, kTermsTag)->wait();
  if (void* const target = mine.data_ptr(); !addends.empty()) {
    kernels::sum(kernels::type_of(flat).value(), addends, {&target, 1}, mine.numel());
  }
  wire_->exchange(sums_out, sums_in, kSumsTag)->wait();
}

}  // namespace bucketred
