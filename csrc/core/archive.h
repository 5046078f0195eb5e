#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace bucketred {

// Saves or loads what a rank has learned about its gradients, as numbers for a checkpoint. The plan
// decides the order of a ring's sums, and the forecast which arrivals are late, so a resumed run
// needs both to get the same bits. A class's one `serialize` method serves both directions.
class Archive {
 public:
  Archive() = default;
  explicit Archive(std::vector<int64_t> saved) : numbers_(std::move(saved)), is_loading_(true) {}

  template <typename... Fields>
  void operator()(Fields&... fields) {
    (transfer(fields), ...);
  }

  // For what the rest depends on. Loading fails if another value was saved.
  void expect(int64_t value) {
    int64_t found = value;
    transfer(found);
    require(found == value);
  }

  void require(bool condition) { has_failed_ |= !condition; }

  bool has_failed() const { return has_failed_; }
  uint64_t digest() const { return digest_; }  // Of what it has loaded so far.
  const std::vector<int64_t>& numbers() const { return numbers_; }

 private:
  template <typename Field>
  void transfer(Field& field) {
    if (!is_loading_) return numbers_.push_back(static_cast<int64_t>(field));
    require(position_ < numbers_.size());
    if (has_failed_) return;
    const int64_t number = numbers_[position_++];
    field = static_cast<Field>(number);
    require(static_cast<int64_t>(field) == number);
    digest_ = (digest_ ^ static_cast<uint64_t>(number)) * 0x100000001b3;
  }

  std::vector<int64_t> numbers_;
  size_t position_ = 0;
  uint64_t digest_ = 0;
  bool is_loading_ = false, has_failed_ = false;
};

}  // namespace bucketred
