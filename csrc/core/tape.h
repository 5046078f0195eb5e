#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace bucketred {

// What a rank has learned of a model's habits, as numbers for a checkpoint. The plan decides the
// order of a ring's sums, and the forecast which arrivals are late, so a resumed run needs both to
// get the same bits. One function a class passes its fields to a tape, which records or plays them.
class Tape {
 public:
  Tape() = default;
  explicit Tape(std::vector<int64_t> recorded) : numbers_(std::move(recorded)), plays_(true) {}

  template <typename... Fields>
  void operator()(Fields&... fields) {
    (pass(fields), ...);
  }

  // For what the rest depends on. A tape that was recorded with another value does not fit.
  void expect(int64_t value) {
    int64_t found = value;
    pass(found);
    require(found == value);
  }

  void require(bool condition) { is_spoiled_ |= !condition; }

  bool is_spoiled() const { return is_spoiled_; }
  uint64_t digest() const { return digest_; }  // Of what it has played so far.
  const std::vector<int64_t>& numbers() const { return numbers_; }

 private:
  template <typename Field>
  void pass(Field& field) {
    if (!plays_) return numbers_.push_back(static_cast<int64_t>(field));
    require(position_ < numbers_.size());
    if (is_spoiled_) return;
    const int64_t number = numbers_[position_++];
    field = static_cast<Field>(number);
    require(static_cast<int64_t>(field) == number);
    digest_ = (digest_ ^ static_cast<uint64_t>(number)) * 0x100000001b3;
  }

  std::vector<int64_t> numbers_;
  size_t position_ = 0;
  uint64_t digest_ = 0;
  bool plays_ = false, is_spoiled_ = false;
};

}  // namespace bucketred
