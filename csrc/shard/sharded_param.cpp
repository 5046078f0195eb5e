#include "shard/sharded_param.h"

#include "core/error.h"

namespace bucketred {
namespace {

using StoragePtr = std::shared_ptr<ShardedStorage>;

void delete_storage(void* context) { delete static_cast<StoragePtr*>(context); }

at::Tensor tensor_on(c10::Storage storage, at::ScalarType type) {
  const auto key = c10::computeDispatchKey(type, at::kStrided, storage.device());
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key,
                                                  c10::scalarTypeToTypeMeta(type));
}

// The same view of another storage, in which the tensor's own begins at `start`.
at::Tensor view_like(const at::Tensor& tensor, c10::Storage storage, int64_t start) {
  at::Tensor view = tensor_on(std::move(storage), tensor.scalar_type());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    start + tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

}  // namespace

std::shared_ptr<ShardedStorage> sharded_storage(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage()) return nullptr;
  c10::StorageImpl& impl = *tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  const auto* storage = impl._mutable_data_ptr_no_checks().cast_context<StoragePtr>(delete_storage);
  return storage ? *storage : nullptr;
}

std::shared_ptr<ShardedStorage> sharded_param_storage(const at::Tensor& tensor) {
  const StoragePtr storage = sharded_storage(tensor);
  const bool is_all = storage && storage->unshard_cache && tensor.numel() == storage->numel() &&
                      tensor.is_contiguous();
  return is_all ? storage : nullptr;
}

at::Tensor make_sharded_tensor(std::string name, at::IntArrayRef sizes, at::ScalarType type,
                               c10::Device device) {
  c10::Storage storage(c10::Storage::use_byte_size_t(),
                       c10::multiply_integers(sizes) * c10::elementSize(type),
                       at::DataPtr(nullptr, device));
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  impl.release_data_and_set_meta_custom_data_ptr_error_msg_(
      name +
      " is sharded, and has no memory for native code to read. Give that code a .clone() of it, "
      "run it inside model.gathered(), or keep the parameter whole with shard(keep_whole=...).");
  impl.set_data_ptr_noswap({nullptr,
                            new StoragePtr(std::make_shared<ShardedStorage>(std::move(name), type)),
                            delete_storage, device});
  at::Tensor tensor = tensor_on(std::move(storage), type);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

at::Tensor make_sharded_cast(const at::Tensor& origin, at::ScalarType type) {
  at::Tensor cast =
      make_sharded_tensor(sharded_storage(origin)->name, origin.sizes(), type, origin.device());
  cast.unsafeGetTensorImpl()->set_sizes_and_strides(origin.sizes(), origin.strides());
  sharded_storage(cast)->origin = view_like(origin, origin.storage(), 0);
  return cast;
}

at::Tensor gather(const at::Tensor& sharded) {
  const StoragePtr storage = sharded_storage(sharded);
  if (!storage) return sharded;
  if (storage->origin.defined()) {
    return view_like(sharded, gather(storage->origin).to(storage->type).storage(), 0);
  }
  if (storage->is_uninitialized) {
    throw Error(Error::Kind::usage,
                storage->name +
                    " was made on the meta device, and has no values yet. Fill it with "
                    "bucketred.load() or bucketred.load_safetensors(), or initialise it inside "
                    "model.gathered(..., edit=True).");
  }
  const Unit& unit = storage->unshard_cache->units()[storage->unit];
  const at::Tensor whole = storage->unshard_cache->whole(storage->unit);
  const int64_t start = unit.offsets[storage->member] * unit.width() / sharded.element_size();
  return view_like(sharded, whole.storage(), start);
}

}  // namespace bucketred
