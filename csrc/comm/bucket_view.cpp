#include "comm/bucket_view.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/record_stream_ops.h>
#include <torch/library.h>

#include <mutex>

#include "autograd/compat.h"
#include "comm/streams.h"
#include "core/prefetch.h"
#include "kernels/pack.h"

namespace bucketred {
namespace {

// What a bucket view's storage owns.
struct ViewContext {
  const c10::Storage memory;
  std::mutex mutex = {};
  std::vector<c10::Stream> recorded = {};
};

void delete_context(void* context) { delete static_cast<ViewContext*>(context); }

ViewContext* context_of(const c10::Storage& storage) {
  return storage.data_ptr().cast_context<ViewContext>(delete_context);
}

// Every call passes this key just before its device's kernel, and torch leaves it free here.
constexpr c10::DispatchKey kBeforeDevice = c10::DispatchKey::BackendSelect;

void record_stream(c10::DispatchKeySet keys, at::Tensor& tensor, c10::Stream stream) {
  ViewContext* context =
      tensor.has_storage() && !tensor.is_cpu() ? context_of(tensor.storage()) : nullptr;
  if (!context) {
    const c10::DispatchKeySet rest(c10::DispatchKeySet::FULL_AFTER, kBeforeDevice);
    return at::_ops::record_stream::redispatch(keys & rest, tensor, stream);
  }
  c10::impl::VirtualGuardImpl(tensor.device().type())
      .recordDataPtrOnStream(context->memory.data_ptr(), stream);
  const std::lock_guard lock(context->mutex);
  if (!std::ranges::count(context->recorded, stream)) context->recorded.push_back(stream);
}

}  // namespace

BucketView::BucketView(const at::Tensor& memory, const Member& member)
    : memory_(memory.storage()),
      start_(static_cast<char*>(memory.data_ptr()) + member.offset * memory.element_size()),
      bytes_(member.numel * memory.element_size()) {
  if (!memory.is_cpu()) {
    // Registered once, and never destroyed: gradients may outlive all else.
    [[maybe_unused]] static const torch::Library* library =
        &(new torch::Library(torch::Library::IMPL, "aten", kBeforeDevice, __FILE__, __LINE__))
             ->impl("record_stream", TORCH_FN(record_stream));
  }
  renew();
}

void BucketView::renew() {
  at::DataPtr data(start_, new ViewContext{memory_}, delete_context, memory_.device());
  storage_ = c10::Storage(c10::Storage::use_byte_size_t(), bytes_, std::move(data),
                          memory_.allocator(), memory_.resizable());
}

bool BucketView::is_view_storage(const c10::Storage& storage) {
  return storage.data_ptr().get_deleter() == delete_context;
}

const c10::Storage& BucketView::allocation_of(const c10::Storage& storage) {
  const ViewContext* context = context_of(storage);
  return context ? context->memory : storage;
}

bool BucketView::holds(const at::Tensor& tensor) const {
  return tensor.defined() && kernels::is_plain(tensor) &&
         tensor.storage().unsafeGetStorageImpl() == storage_.unsafeGetStorageImpl();
}

bool BucketView::is_in_use() {
  if (!is_view_storage(storage_)) renew();  // `share_memory_()` or `resize_()` has moved it.
  if (last_.defined() && (!holds(last_) || last_.requires_grad())) last_.reset();
  if (last_.defined() && !autograd::is_only_reference(last_)) return true;
  if (autograd::count_references(storage_) > (last_.defined() ? 2u : 1u)) return true;
  if (memory_.device_type() == at::kCPU) return false;
  ViewContext& context = *context_of(storage_);
  const std::lock_guard lock(context.mutex);
  for (const c10::Stream stream : std::exchange(context.recorded, {})) {
    Streams::wait_for(stream, memory_.device());
  }
  return false;
}

void BucketView::prefetch_tensor() const {
  prefetch(last_.unsafeGetTensorImpl(), sizeof(c10::TensorImpl));
  prefetch(storage_.unsafeGetStorageImpl(), sizeof(c10::StorageImpl));
}

void BucketView::prefetch_references() const {
  if (last_.defined()) prefetch(autograd::python_object_of(last_));
}

void BucketView::prefetch_memory() const {
  constexpr size_t kSmall = 2048;  // Beyond it the processor sees a stream by itself.
  if (memory_.device_type() == at::kCPU) prefetch(start_, std::min(bytes_, kSmall));
}

bool BucketView::can_reuse_for(const at::Tensor& like) const {
  return last_.defined() && kernels::are_same(last_.sizes(), like.sizes()) &&
         kernels::are_same(last_.strides(), like.strides()) && last_.dtype() == like.dtype() &&
         autograd::is_only_reference(last_);
}

void BucketView::move_in(at::Tensor& gradient) {
  const bool has_graph = gradient.requires_grad();
  if (!has_graph && gradient.use_count() == 1 && can_reuse_for(gradient)) {
    gradient = last_;
    return;
  }
  gradient.unsafeGetTensorImpl()->set_storage_keep_dtype(storage_);
  gradient.unsafeGetTensorImpl()->set_storage_offset(0);
  last_ = has_graph ? at::Tensor() : gradient;
}

at::Tensor BucketView::tensor_like(const at::Tensor& like) {
  if (!can_reuse_for(like)) {
    last_ = at::empty({0}, like.options());
    last_.unsafeGetTensorImpl()->set_storage_keep_dtype(storage_);
    last_.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides());
  }
  return last_;
}

}  // namespace bucketred
