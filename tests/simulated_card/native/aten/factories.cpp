// The operators that deal with a card's memory, and not with its contents.
#include <ATen/EmptyTensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "aten/install.h"
#include "aten/tensors.h"

namespace simulated_card {
namespace {

constexpr c10::DispatchKeySet kOnCard(c10::DispatchKey::CUDA);

c10::Device chosen_device(std::optional<c10::Device> device, std::optional<bool> is_pinned) {
  TORCH_CHECK(!is_pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return device_of(device ? device->index() : -1);
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type,
                 std::optional<at::Layout>, std::optional<c10::Device> device,
                 std::optional<bool> is_pinned, std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(chosen_device(device, is_pinned));
  return at::detail::empty_generic(sizes, c10::GetAllocator(c10::kCUDA), kOnCard,
                                   c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> type, std::optional<at::Layout>,
                         std::optional<c10::Device> device, std::optional<bool> is_pinned) {
  const c10::DeviceGuard guard(chosen_device(device, is_pinned));
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(c10::kCUDA), kOnCard,
                                           c10::dtype_or_default(type));
}

const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() == sizes && !format) return tensor;
  const at::TensorBase model = at::detail::empty_meta(sizes, tensor.scalar_type(), format);
  resize_tensor(tensor, sizes, model.strides());
  return tensor;
}

at::Tensor& set_to_nothing(at::Tensor& tensor) {
  const c10::DeviceGuard guard(tensor.device());
  return tensor.set_(new_storage(0), 0, {0}, {});
}

void record_tensor_on(at::Tensor& tensor, c10::Stream stream) {
  c10::getDeviceAllocator(c10::kCUDA)->recordStream(tensor.storage().data_ptr(), stream);
}

}  // namespace

void install_factories() {
  (new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__))
      ->impl("empty.memory_format", empty)
      .impl("empty_strided", empty_strided)
      .impl("resize_", resize)
      .impl("set_", set_to_nothing)
      .impl("record_stream", record_tensor_on);
}

}  // namespace simulated_card
