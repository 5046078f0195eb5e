#include "comm/pair_sums.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cstring>
#include <future>

#include "kernels/pack.h"
#include "kernels/sum.h"

namespace bucketred {
namespace {

class Promised final : public Work {
 public:
  explicit Promised(std::future<void> future) : future_(std::move(future)) {}

  void wait() override {
    if (future_.valid()) future_.get();
  }

 private:
  std::future<void> future_;
};

// One sum. It goes a piece of each share at a time, so that what arrives is still in the cache when
// it is added, and the next piece travels meanwhile. A piece that is all blank does not travel.
class PairSum {
 public:
  PairSum(Communicator& wire, at::Tensor& inbox, const at::Tensor& flat, const Term& term)
      : wire_(wire),
        rank_(wire.rank()),
        size_(wire.size()),
        flat_(flat),
        term_(term),
        output_(flat.view(at::kByte)),
        input_(term.source.defined() ? term.source.view(at::kByte) : output_),
        share_((output_.numel() + size_ * kUnit - 1) / (size_ * kUnit) * kUnit),
        piece_(std::min(share_, kPiece)),
        pieces_((share_ + piece_ - 1) / piece_),
        inbox_(inbox),
        blanks_(at::zeros({size_, size_ * pieces_}, at::kBool)) {
    const int64_t room = 2 * piece_ * size_;
    if (!inbox.defined() || inbox.numel() < room) inbox = at::empty({room}, at::kByte);
  }

  void run() {
    compare_blanks();
    std::vector<std::unique_ptr<Work>> sums;
    std::unique_ptr<Work> terms = exchange_terms(0);
    for (int64_t number = 0; number < pieces_; ++number) {
      std::exchange(terms, number + 1 < pieces_ ? exchange_terms(number + 1) : nullptr)->wait();
      add_up(number);
      sums.push_back(exchange(
          kSumsTag, [&](int) { return sum_of(rank_, number); },
          [&](int other) { return sum_of(other, number); }));
    }
    for (const auto& flight : sums) flight->wait();
  }

 private:
  static constexpr int kBlanksTag = 1, kTermsTag = 2, kSumsTag = 3;
  static constexpr int64_t kUnit = 4096;  // Fewer bytes are not worth a message.
  static constexpr int64_t kPiece = 1 << 20;

  // A small sum would lose more by the hop than it could save.
  void compare_blanks() {
    const bool skips = share_ >= kPiece;
    const int64_t width = flat_.element_size();
    for (const auto [offset, numel] : term_.blanks) {
      for (int64_t at = offset * width, end = at + numel * width, next; at < end; at = next) {
        const int64_t owner = at / share_, number = at % share_ / piece_;
        const auto [first, last] = bounds(owner, number);
        next = std::min(end, last);
        if (skips && at == first && next == last) {
          is_blank(rank_, owner, number) = true;
        } else {
          std::memset(input_.data_ptr<uint8_t>() + at, 0, next - at);
        }
      }
    }
    if (!skips) return;
    exchange(
        kBlanksTag, [&](int) { return blanks_[rank_]; }, [&](int other) { return blanks_[other]; })
        ->wait();
  }

  std::unique_ptr<Work> exchange_terms(int64_t number) {
    return exchange(
        kTermsTag,
        [&](int other) {
          return is_blank(rank_, other, number) ? at::Tensor() : part(input_, other, number);
        },
        [&](int other) { return term_of(other, number); });
  }

  void add_up(int64_t number) {
    const at::Tensor sum = sum_of(rank_, number);
    if (!sum.defined() || sum.numel() == 0) return;
    std::vector<kernels::Addend> addends;
    for (int other = 0; other < size_; ++other) {
      const at::Tensor term = term_of(other, number);
      if (term.defined()) addends.push_back({term.const_data_ptr(), term_.scale});
    }
    void* const target = sum.data_ptr();
    kernels::sum(kernels::type_of(flat_).value(), addends, {&target, 1}, sum.numel());
  }

  // These two are undefined for what does not travel.

  at::Tensor term_of(int other, int64_t number) {
    if (is_blank(other, rank_, number)) return {};
    const at::Tensor own = part(input_, rank_, number);
    return other == rank_ ? own : inbox_.narrow(0, (2 * other + number % 2) * piece_, own.numel());
  }

  at::Tensor sum_of(int owner, int64_t number) {
    for (int other = 0; other < size_; ++other) {
      if (!is_blank(other, owner, number)) return part(output_, owner, number);
    }
    return {};
  }

  bool& is_blank(int64_t giver, int64_t owner, int64_t number) {
    return blanks_.data_ptr<bool>()[(giver * size_ + owner) * pieces_ + number];
  }

  std::pair<int64_t, int64_t> bounds(int64_t owner, int64_t number) const {
    const auto at = [&](int64_t piece) {
      return std::min(output_.numel(), owner * share_ + std::min(share_, piece * piece_));
    };
    return {at(number), at(number + 1)};
  }

  at::Tensor part(const at::Tensor& bytes, int owner, int64_t number) const {
    const auto [first, last] = bounds(owner, number);
    return bytes.slice(0, first, last);
  }

  using ByRank = c10::function_ref<at::Tensor(int)>;

  std::unique_ptr<Work> exchange(int tag, ByRank to, ByRank from) {
    Messages sent(size_), received(size_);
    for (int other = 0; other < size_; ++other) {
      if (const at::Tensor each = to(other); each.defined() && each.numel()) sent[other] = {each};
      if (const at::Tensor it = from(other); it.defined() && it.numel()) received[other] = {it};
    }
    return wire_.exchange(sent, received, tag);
  }

  Communicator& wire_;
  const int rank_, size_;
  const at::Tensor& flat_;
  const Term& term_;
  const at::Tensor output_, input_;
  const int64_t share_, piece_, pieces_;  // The first two in bytes.
  const at::Tensor& inbox_;
  const at::Tensor blanks_;
};

}  // namespace

std::unique_ptr<Work> PairSums::launch(const at::Tensor& flat, const Term& term) {
  const auto promise = std::make_shared<std::promise<void>>();
  auto flight = std::make_unique<Promised>(promise->get_future());
  worker_.post([this, promise, flat, term] {
    try {
      if (flat.numel() > 0) PairSum(*wire_, inbox_, flat, term).run();
      promise->set_value();
    } catch (...) {
      promise->set_exception(std::current_exception());
    }
  });
  return flight;
}

}  // namespace bucketred
