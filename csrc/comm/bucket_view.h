#pragma once

#include <ATen/core/Tensor.h>

#include "core/plan.h"

namespace bucketred {

// One member's part of a bucket's memory, as a storage of its own. A gradient on a bucket view is
// no view: `detach_()` works, and it saves at its own size. It keeps the bucket's memory alive.
//
// Torch's allocator ignores `record_stream` on memory that is not its own. So a kernel in front of
// torch's notes the stream here, and the bucket waits for it before it writes to the view again.
// That may happen on any thread. All else is under the group's lock.
class BucketView {
 public:
  BucketView(const at::Tensor& memory, const Member& member);

  // Whether a storage is that of any bucket view.
  static bool is_view_storage(const c10::Storage& storage);

  // What the allocator knows of: a bucket view's bucket, or any other storage itself.
  static const c10::Storage& allocation_of(const c10::Storage& storage);

  const c10::Storage& storage() const { return storage_; }
  bool holds(const at::Tensor& tensor) const;

  // Whether anyone else can still see this memory. If not, the current stream may write to it. Call
  // it before each use of the bucket view.
  bool is_in_use();

  // Makes `gradient`, whose values are here already, a tensor on this memory, and so frees its own.
  // It stays the same object if anyone could tell.
  void move_in(at::Tensor& gradient);

  // A tensor on this memory with the sizes and strides of `like`.
  at::Tensor tensor_like(const at::Tensor& like);

  // See [Note: prefetching]. `prefetch_references` reads what `prefetch_tensor` fetches.
  void prefetch_tensor() const;
  void prefetch_references() const;
  void prefetch_memory() const;

  // This rank has been accumulating in it, and no round has taken that gradient yet. Stock DDP
  // would not overwrite what a local backward left, even with gradient_as_bucket_view.
  bool is_local = false;

 private:
  bool can_reuse_for(const at::Tensor& like) const;
  void renew();

  c10::Storage memory_;
  void* start_;
  size_t bytes_;
  c10::Storage storage_;

  // The last gradient. Using it again spares making and freeing its Python object every step.
  at::Tensor last_;
};

}  // namespace bucketred
