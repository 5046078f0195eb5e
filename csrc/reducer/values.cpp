#include "reducer/values.h"

#include <map>

#include "comm/packer.h"
#include "reducer/sparse.h"

namespace bucketred {
namespace {

// Two chunks are under way at most, so a model is never held twice. On a CPU more would be no
// faster, and shared memory would keep it through the first steps.
int64_t chunk_bytes(const at::Tensor& like) { return like.is_cpu() ? 2 << 20 : 64 << 20; }

// A sharded parameter's storage has no memory, and only names who keeps its one value.
bool is_stored_elsewhere(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return false;
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  const at::DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  return !data.get() && data.get_context();
}

// By bits, so that a NaN equals itself.
bool has_same_bits(const at::Tensor& tensor, const at::Tensor& place) {
  const at::Tensor copy = place.new_empty({place.numel()});
  copy.view(place.sizes()).copy_(tensor);
  return copy.view(at::kByte).equal(place.view(-1).view(at::kByte));
}

}  // namespace

ValueSync::ValueSync(std::vector<Item> items, Transport& transport, MemoryCheck& memory)
    : items_(std::move(items)), transport_(transport), memory_(memory) {
  // Keyed by what all ranks agree on, so that all cut and order the chunks alike.
  std::map<std::tuple<std::string_view, std::string_view, int32_t, int>, Chunk> open;
  for (size_t number = 0; number < items_.size(); ++number) {
    const RosterEntry& agreed = *items_[number].agreed;
    const at::Tensor& tensor = items_[number].slot->tensor;
    if (agreed.lazy || tensor.numel() == 0 || transport.size() == 1) continue;
    if (is_stored_elsewhere(tensor)) continue;
    if (items_[number].slot->is_wrapper && !agreed.trainable) continue;
    if (tensor.layout() != at::kStrided) {
      sparse_.push_back(number);
      continue;
    }
    Chunk& chunk = open[{agreed.dtype, agreed.device, agreed.device_slot, items_[number].source}];
    chunk.items.push_back(number);
    chunk.numel += tensor.numel();
    if (chunk.numel * tensor.element_size() >= chunk_bytes(tensor)) {
      add(std::exchange(chunk, {}));
    }
  }
  for (auto& [key, chunk] : open) {
    if (!chunk.items.empty()) add(std::move(chunk));
  }
  pool_.allocate(transport);
}

void ValueSync::add(Chunk chunk) {
  constexpr int64_t kSmallBytes = 1 << 20;
  const at::Tensor& like = items_[chunk.items.front()].slot->tensor;
  const int64_t bytes = chunk.numel * like.element_size();
  if (bytes > kSmallBytes) {
    chunk.block = pool_.request(bytes, like.device());
  } else {
    chunk.buffer = transport_.allocate(chunk.numel, like.scalar_type(), like.device());
  }
  chunks_.push_back(std::move(chunk));
}

void ValueSync::launch() {
  for (size_t number : sparse_) sync_sparse(number);
  for (const Chunk& chunk : chunks_) {
    if (chunk.block) std::exchange(older_, std::exchange(newer_, {})).wait();
    newer_.append(broadcast(chunk));
  }
}

Work ValueSync::broadcast(const Chunk& chunk) {
  const Item& first = items_[chunk.items.front()];
  const at::ScalarType type = first.slot->tensor.scalar_type();
  Packer packer(chunk.block ? pool_.get(*chunk.block, chunk.numel, type) : chunk.buffer);
  for (size_t number : chunk.items) packer.append(items_[number].slot->tensor);
  return packer.broadcast(transport_, first.source,
                          [this, &chunk](size_t i, const at::Tensor& value) {
                            const Item& item = items_[chunk.items[i]];
                            memory_.attempt([&] {
                              if (item.compare && !has_same_bits(item.slot->tensor, value)) {
                                differed_.push_back(chunk.items[i]);
                              }
                            });
                          });
}

void ValueSync::sync_sparse(size_t number) {
  const Item& item = items_[number];
  at::Tensor tensor = item.slot->tensor;
  const SparseInput input{item.source == transport_.rank() ? tensor : at::Tensor(), tensor.sizes(),
                          tensor.scalar_type(), tensor.device()};
  int64_t bytes = 0;
  const at::Tensor value = sum_sparse({&input, 1}, 1, transport_, memory_, bytes).front();
  memory_.attempt([&] {
    if (item.compare) {
      const at::Tensor difference = tensor.detach().to_sparse().sub(value.to_sparse()).coalesce();
      if (difference._values().any().item<bool>()) differed_.push_back(number);
    }
    assign_sparse(tensor, value);
  });
}

std::vector<size_t> ValueSync::finish() {
  older_.wait();
  newer_.wait();
  return std::move(differed_);
}

}  // namespace bucketred
