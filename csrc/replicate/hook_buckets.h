#pragma once

#include <unordered_set>

#include "replicate/bucket.h"

namespace bucketred {

// The gradients of `parameters`, each row-major, end to end. Or a sparse one as it is.
struct HookBucket {
  at::Tensor buffer;
  std::vector<at::Tensor> parameters;
};

// Runs the user's comm hook. Each result has its bucket's type, size and device, and is flat and
// contiguous unless the bucket was sparse.
using CommHook =
    std::function<std::vector<at::Tensor>(std::vector<HookBucket>, bool layout_changed)>;

// The buckets that a user's comm hook gets, in place of the plan's. It is used under the group's
// lock.
//
// [Note: comm hooks]
// A hook may be lossy or keep state by bucket, so nothing can be speculated on: a residual would be
// compressed twice, and a new plan would scramble the state. So the round only agrees on who has a
// gradient. The hook runs when that round is over, once a bucket, on whole gradients, and an error
// in it leaves the group in step.
//
// The layout depends on the roster and not on arrivals. A parameter that is in it stays, and is
// zeros where it has no gradient. It changes only if it must: for a gradient that has no place.
class HookBuckets {
 public:
  explicit HookBuckets(const EngineContext& context) : context_(context) {}

  // Copies this rank's gradients, undivided. Collective.
  void pack(const Section& section);

  // Runs the hook on what was packed, and puts its results into `.grad` where some rank had one.
  void run(const CommHook& hook);

  void discard() {
    packed_.clear();
    reserved_.clear();
  }

  // Of the last round.
  int64_t count() const { return std::ssize(layouts_); }
  int64_t bytes() const { return bytes_; }

 private:
  struct Layout {
    BucketPlan plan;     // Without padding.
    bool may_be_sparse;  // If so, it has one member.
    std::optional<int64_t> sparse_dims = {};
  };

  Slot& slot_of(const Member& member) const { return *context_.slot_table.parameter(member.index); }
  void lay_out();
  void agree_on_sparsity();
  HookBucket pack_one(const Layout& layout) const;
  void unpack(const Layout& layout, const at::Tensor& result) const;

  const EngineContext& context_;
  uint64_t roster_version_ = 0;
  bool is_current_ = false;  // Whether `layouts_` has a place for each gradient of that roster.
  std::vector<Layout> layouts_;
  std::unordered_set<std::string> members_;
  std::string signature_;
  bool has_changed_ = false;  // Since the hook last ran.

  std::vector<bool> is_used_;  // By Index.
  std::vector<HookBucket> packed_;
  std::unordered_map<Index, at::Tensor> reserved_;
  int64_t bytes_ = 0;
};

}  // namespace bucketred
