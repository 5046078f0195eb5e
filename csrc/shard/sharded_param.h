#pragma once

#include "shard/unshard_cache.h"

namespace bucketred {

// [Note: sharded tensors]
// A sharded parameter keeps its shape, type and device, and has a storage with no memory, which its
// views share. A `Pin` gives that storage the memory of the gathered unit for a while. Without one,
// native code that takes its address gets an error, so nothing is ever read after it was freed.
//
// Autograd saves only sharded tensors, and so keeps no unit. Two things pin them:
// - a `Scope`, for a module's forward and backward. See [Note: scopes];
// - each operation that reads one, wherever it runs. See [Note: interception].
// So nothing has to foresee which module reads which weight, or how often.

// It marks sharded tensors, and passes on to their views. Torch keeps it for a library outside its
// tree that fills parameters late, and has no kernel of its own for it.
constexpr c10::DispatchKey kShardedKey = c10::DispatchKey::DeferredInit;

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// The values of a sharded storage.
struct GatheredValues {
  GatheredValues() = default;

  // They are ready on the current stream.
  GatheredValues(at::Tensor memory, uint64_t version);

  at::Tensor memory;     // It begins where the storage does.
  uint64_t version = 0;  // Of the slices that it was gathered from.
  std::optional<c10::Stream> stream;
};

// What a sharded tensor's storage owns in place of memory. Only Python writes to it, under the GIL,
// but for the pins, which any thread may take.
struct ShardedStorage {
  std::string name;
  at::ScalarType type;
  c10::DimVector sizes, strides;  // Of the parameter. Its slices are row-major all the same.
  bool is_uninitialized = true;

  std::shared_ptr<UnshardCache> unshard_cache = nullptr;  // Null until one has its slices.
  size_t unit = 0, member = 0;

  at::Tensor origin = {};  // For a cast, which has no cache: the tensor that it is a cast of.
  std::atomic<uint64_t> views_changed = 0;  // In place, which autograd counts as a write.

  std::mutex mutex = {};
  int pins = 0;
  GatheredValues pinned = {};
  at::Tensor stale = {};  // From before a write. Another thread may just have taken its address.
  std::optional<std::string> refusal = {};  // While it is pinned: the error for native code.

  bool has_values() const { return !is_uninitialized || origin.defined(); }
  uint64_t version() const;  // It grows whenever what was gathered may be out of date.
  uint64_t count_known_changes() const { return version() + views_changed; }

  const ShardSpec& cut() const { return unshard_cache->units()[unit].cuts[member]; }

  // These count elements of `type`, also in a unit that is cut in bytes.
  int64_t numel() const { return elements(cut().numel); }
  int64_t start() const { return elements(cut().start(unshard_cache->units()[unit].rank)); }
  at::Tensor slice() const {
    const at::Tensor own = unshard_cache->units()[unit].slice_of(member);
    return own.scalar_type() == type ? own : own.view(type);
  }
  int64_t elements(int64_t of_unit) const {
    const auto width = static_cast<int64_t>(c10::elementSize(type));
    return of_unit * unshard_cache->units()[unit].width() / width;
  }
};

// Null unless the tensor is sharded.
std::shared_ptr<ShardedStorage> sharded_storage(const at::Tensor& tensor);

// Null unless it is the whole of a sharded parameter whose slices are in an UnshardCache.
std::shared_ptr<ShardedStorage> sharded_param_storage(const at::Tensor& tensor);

// It has the shape of `like`, and its strides too if those leave no gap and no overlap.
at::Tensor make_sharded_tensor(std::string name, const at::Tensor& like, at::ScalarType type,
                               c10::Device device);

// Autocast keeps its casts, and autograd saves them. A sharded one is cast whenever it is read. The
// origin must be dense.
at::Tensor make_sharded_cast(const at::Tensor& origin, at::ScalarType type);

// The values of a sharded tensor as an ordinary one, in memory that must not be written.
at::Tensor gather(const at::Tensor& sharded);

GatheredValues gathered_values(const at::Tensor& sharded);

// While one lasts, the storage of a sharded tensor has memory, ready on the current stream.
class Pin {
 public:
  // It gathers, unless the storage's values or those `known` are current.
  explicit Pin(const at::Tensor& sharded, const GatheredValues& known = {})
      : Pin(sharded.storage(), known) {}
  Pin(Pin&&) = default;
  Pin& operator=(Pin&& other) noexcept {
    std::swap(storage_, other.storage_);
    std::swap(memory_, other.memory_);
    return *this;
  }
  ~Pin();

  // Gathers again if the slices have changed.
  void refresh() { *this = Pin(storage_, {}); }

  static bool is_pinned(const at::Tensor& sharded);

 private:
  Pin(c10::Storage storage, const GatheredValues& known);

  c10::Storage storage_;
  at::Tensor memory_;
};

// Before a pin that may gather. Backward has a check of its own.
void refuse_capture_of(const at::Tensor& sharded);

}  // namespace bucketred
