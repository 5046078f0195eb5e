#include "aten/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#include <c10/core/DeviceGuard.h>

#include "card/memory.h"
#include "card/streams.h"

namespace simulated_card {
namespace {

template <typename Change>
at::Tensor with_parts_changed(const at::Tensor& sparse, const Change& change) {
  const at::Tensor indices = change(sparse._indices()), values = change(sparse._values());
  return at::_sparse_coo_tensor_with_dims_and_tensors(
      sparse.sparse_dim(), sparse.dense_dim(), sparse.sizes(), indices, values,
      values.options().layout(c10::kSparse), sparse.is_coalesced());
}

}  // namespace

c10::Device device_of(int card) {
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(card_or_current(card))};
}

c10::Stream to_torch(Stream stream) {
  return c10::Stream(c10::Stream::UNSAFE, device_of(stream.card), stream.id);
}

Stream from_torch(const c10::Stream& stream) {
  return {card_or_current(stream.device_index()), static_cast<int>(stream.id())};
}

Span span_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  const size_t size =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
  const auto begin = reinterpret_cast<uintptr_t>(tensor.storage().data()) +
                     tensor.storage_offset() * tensor.element_size();
  return {begin, begin + size};
}

void touch(const Launch& launch, const at::Tensor& tensor, bool writes) {
  if (!tensor.is_sparse()) return launch.touch(span_of(tensor), writes);
  launch.touch(span_of(tensor._indices()), writes);
  launch.touch(span_of(tensor._values()), writes);
}

c10::Storage on_host(const c10::Storage& storage) {
  using Bytes = std::shared_ptr<char>;
  auto* const bytes = new Bytes(bytes_at(storage.data()));
  c10::DataPtr data(
      bytes->get(), bytes, [](void* owner) { delete static_cast<Bytes*>(owner); }, c10::kCPU);
  return {c10::Storage::use_byte_size_t(), *bytes ? storage.nbytes() : 0, std::move(data),
          c10::GetAllocator(c10::kCPU), /*resizable=*/true};
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.is_sparse()) return view_like(tensor, on_host(tensor.storage()));
  return with_parts_changed(tensor, [](const at::Tensor& part) { return on_host(part); });
}

at::Tensor view_like(const at::Tensor& like, c10::Storage storage) {
  const c10::DispatchKeySet keys(storage.device().is_cpu() ? c10::DispatchKey::CPU
                                                           : c10::DispatchKey::CUDA);
  at::Tensor view =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                    like.storage_offset());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

at::Tensor to_card(const at::Tensor& result, const Launch& launch) {
  if (result.is_sparse()) {
    return with_parts_changed(result,
                              [&](const at::Tensor& part) { return to_card(part, launch); });
  }
  const size_t size = result.storage().nbytes();
  const at::Tensor copy = view_like(result, new_storage(size));
  touch(launch, copy, /*writes=*/true);
  if (size > 0) std::memcpy(bytes_at(copy.storage().data()).get(), result.storage().data(), size);
  return copy;
}

c10::Storage new_storage(size_t size) {
  return c10::Storage(c10::Storage::use_byte_size_t(), size, c10::GetAllocator(c10::kCUDA),
                      /*resizable=*/true);
}

void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr data = c10::GetAllocator(c10::kCUDA)->allocate(size);
  if (const size_t kept = std::min(size, storage.nbytes()); kept > 0) {
    const Launch launch(current_stream(), "launches", "resize_");
    launch.touch(Span::at(storage.data(), kept), /*writes=*/false);
    launch.touch(Span::at(data.get(), kept), /*writes=*/true);
    std::memcpy(bytes_at(data.get()).get(), bytes_at(storage.data()).get(), kept);
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

void resize_tensor(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const size_t needed = at::detail::computeStorageNbytes(sizes, strides, tensor.element_size(),
                                                         tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

}  // namespace simulated_card
