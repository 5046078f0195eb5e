#pragma once

#include "reducer/engine.h"

namespace bucketred {

// For `find_nonfinite`: says where a NaN or an infinity was before the sum. All ranks get the same
// warning, for the first of each run of rounds that have one. Used under the group's lock.
class NonfiniteSearch final : public RoundObserver {
 public:
  explicit NonfiniteSearch(const EngineContext& context) : context_(context) {
    context.nonfinite.enable();
  }

  void on_reduced() override;
  void on_round_end(const RoundRecord&) override { ++rounds_; }

 private:
  const EngineContext& context_;
  int64_t rounds_ = 0;
  bool was_found_ = false;  // In the last round, on any rank.
};

}  // namespace bucketred
