// A card's tensors, and CPU tensors over the same bytes, on which the CPU's kernels do the work.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "card/launch.h"

namespace simulated_card {

c10::Device device_of(int card = -1);
c10::Stream to_torch(Stream stream);
Stream from_torch(const c10::Stream& stream);

// While one lives, this thread's operations are the card's own business: autograd, autocast,
// dispatch modes and the profiler do not see them.
class InsideCard {
  c10::impl::ExcludeDispatchKeyGuard excluded_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                               c10::autocast_dispatch_keyset | c10::python_ks};
  at::DisableRecordFunctionGuard unprofiled_;
};

// From a dense tensor's first element to its last.
Span span_of(const at::Tensor& tensor);
void touch(const Launch& launch, const at::Tensor& tensor, bool writes);

// These keep the bytes alive, but not the block. They also take pinned memory.
c10::Storage on_host(const c10::Storage& storage);
at::Tensor on_host(const at::Tensor& tensor);

// A tensor over `storage` with the type and shape of `like`.
at::Tensor view_like(const at::Tensor& like, c10::Storage storage);

// A copy of a CPU kernel's result on the current card, as if `launch` had written it there.
at::Tensor to_card(const at::Tensor& result, const Launch& launch);

c10::Storage new_storage(size_t size);
void resize_storage(const c10::Storage& storage, size_t size);
void resize_tensor(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides);

}  // namespace simulated_card
