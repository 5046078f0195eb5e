#include "core/ledger.h"

#include <algorithm>
#include <bit>

namespace bucketred {

bool Section::any(Mark mark) const {
  for (size_t at = word(mark, 0); at < words_.size(); at += kMarks) {
    if (words_[at] != 0) return true;
  }
  return false;
}

void Section::set_finish_order(size_t order) {
  words_[1] |= uint64_t{1} << std::min<size_t>(order, 63);
}

int Section::finish_order() const { return static_cast<int>(std::bit_width(words_[1] >> 1)); }

void Section::set_payload(const Payload& payload) { std::ranges::copy(payload, &words_[kPayload]); }

Section::Payload Section::payload() const {
  Payload payload;
  std::copy_n(&words_[kPayload], payload.size(), payload.begin());
  return payload;
}

Ledger::Ledger(std::span<const size_t> sizes) : starts_{1} {
  for (size_t size : sizes) {
    starts_.push_back(starts_.back() + Section::kHeader + (size + 63) / 64 * Section::kMarks);
  }
  words_.resize(starts_.back());
}

Section Ledger::section(size_t number) {
  return Section(std::span(words_).subspan(starts_[number], starts_[number + 1] - starts_[number]));
}

}  // namespace bucketred
