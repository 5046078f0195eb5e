#include "shard/sharded_param.h"

#include "autograd/compat.h"
#include "shard/interception.h"
#include "shard/interpreter.h"

namespace bucketred {
namespace {

using StoragePtr = std::shared_ptr<ShardedStorage>;

void delete_storage(void* context) { delete static_cast<StoragePtr*>(context); }

const StoragePtr* context_of(const c10::Storage& storage) {
  at::DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  return data.cast_context<StoragePtr>(delete_storage);
}

// Other threads may be reading the context, which is written again with the value that it has.
void set_address(c10::StorageImpl& impl, void* address) {
  at::DataPtr& data = impl._mutable_data_ptr_no_checks();
  new (&data) at::DataPtr(address, data.get_context(), delete_storage, data.device());
}

void take_memory(c10::StorageImpl& impl, std::optional<std::string> refusal) {
  impl.release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(refusal));
  set_address(impl, nullptr);
}

at::Tensor tensor_on(c10::Storage storage, at::ScalarType type) {
  c10::DispatchKeySet keys(c10::computeDispatchKey(type, at::kStrided, storage.device()));
  if (context_of(storage)) keys = keys.add(kShardedKey);
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                  c10::scalarTypeToTypeMeta(type));
}

at::Tensor view_of(c10::Storage storage, at::ScalarType type, at::IntArrayRef sizes,
                   at::IntArrayRef strides, int64_t offset) {
  at::Tensor view = tensor_on(std::move(storage), type);
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return view;
}

// The same view of another storage, in which the tensor's own begins at `start`.
at::Tensor view_like(const at::Tensor& tensor, c10::Storage storage, int64_t start) {
  at::Tensor view = view_of(std::move(storage), tensor.scalar_type(), tensor.sizes(),
                            tensor.strides(), start + tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

std::optional<c10::Stream> stream_of(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(tensor.device().type()).getStream(tensor.device());
}

at::Tensor fetch(const ShardedStorage& storage) {
  if (storage.origin.defined()) {
    const c10::impl::ExcludeDispatchKeyGuard unseen_by_modes(c10::python_ks);
    return gather(storage.origin).to(storage.type);
  }
  if (storage.is_uninitialized) {
    throw Error(Error::Kind::usage,
                storage.name +
                    " was made on the meta device, and has no values yet. Fill it with "
                    "bucketred.load() or bucketred.load_safetensors(), or initialise it inside "
                    "model.gathered(..., edit=True).");
  }
  // Gathering is no part of the model, for a dispatch mode or a transform to record.
  const c10::impl::ExcludeDispatchKeyGuard unseen(
      c10::python_ks | c10::DispatchKeySet({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                            c10::DispatchKey::FuncTorchDynamicLayerBackMode,
                                            c10::DispatchKey::Tracer}));
  at::Tensor whole;
  Interpreter::instance->without_gil([&] { whole = storage.unshard_cache->whole(storage.unit); });
  const Unit& unit = storage.unshard_cache->units()[storage.unit];
  const int64_t start = storage.elements(unit.offsets[storage.member]);
  const at::Tensor values =
      view_of(whole.storage(), storage.type, storage.sizes, storage.strides, start);
  if (values.is_contiguous()) return values;
  values.unsafeGetTensorImpl()->set_sizes_contiguous(storage.sizes);
  return values.new_empty_strided(storage.sizes, storage.strides).copy_(values);
}

GatheredValues find_or_fetch(ShardedStorage& storage, GatheredValues values = {}) {
  const uint64_t version = storage.version();
  if (const std::lock_guard lock(storage.mutex);
      storage.pins > 0 && storage.pinned.version == version) {
    values = storage.pinned;
  }
  if (!values.memory.defined() || values.version != version) {
    return {fetch(storage), version};
  }
  if (values.stream != stream_of(values.memory)) {
    Streams::wait_for(*values.stream, values.memory.device());
    Streams::use(values.memory);
  }
  return values;
}

}  // namespace

uint64_t ShardedStorage::version() const {
  if (origin.defined()) return sharded_storage(origin)->version();
  return unshard_cache ? unshard_cache->version() : 0;
}

std::shared_ptr<ShardedStorage> sharded_storage(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage()) return nullptr;
  const StoragePtr* storage = context_of(tensor.unsafeGetTensorImpl()->unsafe_storage());
  return storage ? *storage : nullptr;
}

std::shared_ptr<ShardedStorage> sharded_param_storage(const at::Tensor& tensor) {
  const StoragePtr storage = sharded_storage(tensor);
  if (!storage || !storage->unshard_cache || tensor.numel() != storage->numel()) return nullptr;
  if (tensor.sizes() == storage->sizes && tensor.strides() == storage->strides) return storage;
  const at::Tensor own =
      view_of(tensor.storage(), storage->type, storage->sizes, storage->strides, 0);
  return tensor.is_contiguous() && own.is_contiguous() ? storage : nullptr;
}

at::Tensor make_sharded_tensor(std::string name, const at::Tensor& like, at::ScalarType type,
                               c10::Device device) {
  intercept_sharded_tensors();
  const auto sharded = std::make_shared<ShardedStorage>(std::move(name), type);
  c10::Storage storage(c10::Storage::use_byte_size_t(), like.numel() * c10::elementSize(type),
                       at::DataPtr(nullptr, new StoragePtr(sharded), delete_storage, device));
  take_memory(
      *storage.unsafeGetStorageImpl(),
      sharded->name +
          " is sharded, and has memory for native code to read only in the forward and backward of "
          "its module. Give that code a .clone() of it, run it inside model.gathered(), or keep "
          "the "
          "parameter whole with shard(keep_whole=...).");
  at::Tensor tensor = tensor_on(std::move(storage), type);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(like.sizes());
  if (like.is_non_overlapping_and_dense()) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides());
  }
  sharded->sizes = c10::DimVector(tensor.sizes());
  sharded->strides = c10::DimVector(tensor.strides());
  return tensor;
}

at::Tensor make_sharded_cast(const at::Tensor& origin, at::ScalarType type) {
  at::Tensor cast =
      make_sharded_tensor(sharded_storage(origin)->name, origin, type, origin.device());
  sharded_storage(cast)->origin = view_like(origin, origin.storage(), 0);
  return cast;
}

at::Tensor gather(const at::Tensor& sharded) {
  const StoragePtr storage = sharded_storage(sharded);
  if (!storage) return sharded;
  const at::Tensor memory = find_or_fetch(*storage).memory;
  const int64_t start = memory.storage_offset() * memory.element_size() / sharded.element_size();
  return view_like(sharded, memory.storage(), start);
}

GatheredValues::GatheredValues(at::Tensor memory, uint64_t version)
    : memory(std::move(memory)), version(version), stream(stream_of(this->memory)) {}

GatheredValues gathered_values(const at::Tensor& sharded) {
  return find_or_fetch(*sharded_storage(sharded));
}

Pin::Pin(c10::Storage sharded, const GatheredValues& known) {
  ShardedStorage& storage = **context_of(sharded);
  GatheredValues values = find_or_fetch(storage, known);
  storage_ = std::move(sharded);
  c10::StorageImpl& impl = *storage_.unsafeGetStorageImpl();
  at::Tensor freed;  // After the lock: that may need the GIL.
  const std::lock_guard lock(storage.mutex);
  if (storage.pins == 0 || storage.pinned.version < values.version) {
    set_address(impl, values.memory.mutable_data_ptr());
    freed = std::exchange(storage.stale, std::exchange(storage.pinned, std::move(values)).memory);
  }
  if (storage.pins++ == 0) storage.refusal = autograd::allow_data_access(impl);
  memory_ = storage.pinned.memory;
}

Pin::~Pin() {
  if (!storage_) return;
  ShardedStorage& storage = **context_of(storage_);
  std::array<at::Tensor, 2> freed;
  const std::lock_guard lock(storage.mutex);
  if (--storage.pins > 0) return;
  take_memory(*storage_.unsafeGetStorageImpl(), std::move(storage.refusal));
  freed = {std::move(storage.pinned.memory), std::move(storage.stale)};
}

bool Pin::is_pinned(const at::Tensor& sharded) {
  ShardedStorage& storage = **context_of(sharded.storage());
  const std::lock_guard lock(storage.mutex);
  return storage.pins > 0;
}

void refuse_capture_of(const at::Tensor& sharded) {
  if (sharded.is_cpu() || Pin::is_pinned(sharded) || autograd::Task::current()) return;
  Interpreter::instance->refuse_if_capturing(sharded);
}

}  // namespace bucketred
