#pragma once

#include <c10/core/Storage.h>

#include <optional>

namespace bucketred {

// When a parameter whose gradient the user has kept may get a bucket view again. See
// [Note: bucket views]. That gradient has to be gone, so a parameter pins one old bucket at most.
// And the wait doubles each time, so a user who always keeps the last gradient costs few new
// buckets.
class ViewBackoff {
 public:
  void note_kept(const c10::Storage& bucket_view) {
    kept_ = bucket_view.getWeakStorageImpl();
    rounds_left_ = wait_ *= 2;
  }

  void make_permanent() { is_permanent_ = true; }

  // Counts a round, and returns whether the parameter still has to wait.
  bool count_round() { return is_permanent_ || !kept_->expired() || --rounds_left_ > 0; }

 private:
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> kept_;
  int64_t wait_ = 4, rounds_left_ = 0;
  bool is_permanent_ = false;
};

}  // namespace bucketred
