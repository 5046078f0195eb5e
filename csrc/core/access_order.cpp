#include "core/access_order.h"

namespace bucketred {

void AccessOrder::follow(uint32_t code) {
  if (known_.size() >= most_known_) known_.clear();
  Successor& successor = known_.try_emplace(now_.last_two_, Successor{code, true}).first->second;
  successor = {code, successor.code == code};
  now_.last_two_ = now_.last_two_ << 32 | code;
}

void AccessOrder::note_end() {
  if (now_.last_two_ != 0) follow(kEnd);
  now_ = {};
}

std::optional<size_t> AccessOrder::next(Cursor& cursor) const {
  const auto found = known_.find(cursor.last_two_);
  if (found == known_.end()) return std::nullopt;
  const auto [code, is_trusted] = found->second;
  if (!is_trusted || code == kEnd) return std::nullopt;
  cursor.last_two_ = cursor.last_two_ << 32 | code;
  return code / 2 - 1;
}

}  // namespace bucketred
