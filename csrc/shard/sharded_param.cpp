#include "shard/sharded_param.h"

#include "core/error.h"

namespace bucketred {
namespace {

using HomePtr = std::shared_ptr<Home>;

void leave_home(void* context) { delete static_cast<HomePtr*>(context); }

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

std::shared_ptr<Home> home_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage()) return nullptr;
  c10::StorageImpl& storage =
      *tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  const auto* home = storage._mutable_data_ptr_no_checks().cast_context<HomePtr>(leave_home);
  return home ? *home : nullptr;
}

std::shared_ptr<Home> home_of_parameter(const at::Tensor& tensor) {
  const HomePtr home = home_of(tensor);
  const bool is_all =
      home && home->unshard_cache && tensor.numel() == home->cut().numel && tensor.is_contiguous();
  return is_all ? home : nullptr;
}

at::Tensor make_hollow(std::string name, at::IntArrayRef sizes, at::ScalarType type,
                       c10::Device device) {
  c10::Storage storage(c10::Storage::use_byte_size_t(),
                       c10::multiply_integers(sizes) * c10::elementSize(type),
                       at::DataPtr(nullptr, device));
  c10::StorageImpl& hollow = *storage.unsafeGetStorageImpl();
  hollow.release_data_and_set_meta_custom_data_ptr_error_msg_(
      name +
      " is sharded, and has no memory for native code to read. Give that code a .clone() of it, "
      "run it inside model.gathered(), or keep the parameter whole with shard(keep_whole=...).");
  hollow.set_data_ptr_noswap(
      {nullptr, new HomePtr(std::make_shared<Home>(std::move(name), type)), leave_home, device});
  at::Tensor tensor = tensor_on(std::move(storage), type);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

at::Tensor make_hollow_cast(const at::Tensor& origin, at::ScalarType type) {
  at::Tensor cast = make_hollow(home_of(origin)->name, origin.sizes(), type, origin.device());
  cast.unsafeGetTensorImpl()->set_sizes_and_strides(origin.sizes(), origin.strides());
  home_of(cast)->origin = view_like(origin, origin.storage(), 0);
  return cast;
}

at::Tensor gather(const at::Tensor& hollow) {
  const HomePtr home = home_of(hollow);
  if (!home) return hollow;
  if (home->origin.defined()) {
    return view_like(hollow, gather(home->origin).to(home->type).storage(), 0);
  }
  if (home->is_blank) {
    throw Error(Error::Kind::usage,
                home->name +
                    " was made on the meta device, and has no values yet. Fill it with "
                    "bucketred.load() or bucketred.load_safetensors(), or initialise it inside "
                    "model.gathered(..., edit=True).");
  }
  const Unit& unit = home->unshard_cache->units()[home->unit];
  const at::Tensor whole = home->unshard_cache->whole(home->unit);
  const int64_t start = unit.offsets[home->member] * unit.width() / hollow.element_size();
  return view_like(hollow, whole.storage(), start);
}

}  // namespace bucketred
