#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <unordered_map>

namespace bucketred {

// The order in which this rank last read a model's units, for prefetching. It is not thread-safe.
//
// The next access is predicted from the last two, so a layer that runs forward, again in a
// checkpoint and then backward has a successor for each. A successor that has just changed is not
// trusted until it has come twice: behind a router, a guess would only waste a gather.
class AccessOrder {
 public:
  struct Access {
    size_t unit;
    bool in_backward;

    bool operator==(const Access&) const = default;
  };

  // A position in the order.
  class Cursor {
    friend class AccessOrder;
    uint64_t last_two_ = 0;
  };

  explicit AccessOrder(size_t units) : most_known_(64 * units + 1024) {}

  void note(Access access) {
    follow(static_cast<uint32_t>(2 * (access.unit + 1) + access.in_backward));
  }

  // The weights are about to change, so nothing may be fetched across this point.
  void note_end() {
    if (now_.last_two_ != 0) follow(kEnd);
    now_ = {};
  }

  Cursor now() const { return now_; }

  // The unit that is expected after `cursor`, which moves on to it.
  std::optional<size_t> next(Cursor& cursor) const {
    const auto found = known_.find(cursor.last_two_);
    if (found == known_.end()) return std::nullopt;
    const auto [code, is_trusted] = found->second;
    if (!is_trusted || code == kEnd) return std::nullopt;
    cursor.last_two_ = cursor.last_two_ << 32 | code;
    return code / 2 - 1;
  }

 private:
  static constexpr uint32_t kEnd = 0;

  struct Successor {
    uint32_t code;
    bool is_trusted;
  };

  void follow(uint32_t code) {
    if (known_.size() >= most_known_) known_.clear();
    Successor& successor = known_.try_emplace(now_.last_two_, Successor{code, true}).first->second;
    successor = {code, successor.code == code};
    now_.last_two_ = now_.last_two_ << 32 | code;
  }

  const size_t most_known_;
  std::unordered_map<uint64_t, Successor> known_;
  Cursor now_;
};

}  // namespace bucketred
