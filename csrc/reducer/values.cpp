#include "reducer/values.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_foreach_copy.h>
#include <c10/util/strides.h>

#include <map>

#include "kernels/pack.h"
#include "reducer/sparse.h"
#include "shard/sharded_param.h"

namespace bucketred {
namespace {

// Two chunks are under way at most, so a model is never held twice. On a CPU more would be no
// faster, and shared memory would keep it through the first steps.
int64_t chunk_bytes(const at::Tensor& like) { return like.is_cpu() ? 2 << 20 : 64 << 20; }

// An expanded tensor cannot be written as a whole, but its one real row can.
void copy_into_expanded(at::Tensor target, at::Tensor value) {
  for (int64_t dim = 0; dim < target.dim(); ++dim) {
    if (target.stride(dim) != 0 || target.size(dim) < 2) continue;
    target = target.narrow(dim, 0, 1);
    value = value.narrow(dim, 0, 1);
  }
  target.copy_(value);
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
    const Agreed& agreed = *items_[number].agreed;
    const at::Tensor& tensor = items_[number].slot->tensor;
    if (agreed.lazy || tensor.numel() == 0 || transport.size() == 1) continue;
    if (home_of(tensor)) continue;  // Its one value is in its unshard cache.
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
  large_.allocate(transport);
  small_.allocate(transport);
}

void ValueSync::add(Chunk chunk) {
  constexpr int64_t kSmallBytes = 1 << 20;
  const at::Tensor& like = items_[chunk.items.front()].slot->tensor;
  const int64_t bytes = chunk.numel * like.element_size();
  chunk.is_large = bytes > kSmallBytes;
  chunk.block = (chunk.is_large ? large_ : small_).request(bytes, like.device());
  waiting_.push_back(std::move(chunk));
}

void ValueSync::launch() {
  for (size_t number : sparse_) sync_sparse(number);
  for (Chunk& chunk : std::exchange(waiting_, {})) launch_one(std::move(chunk));
}

std::vector<at::Tensor> ValueSync::places(const Chunk& chunk) const {
  std::vector<at::Tensor> places;
  int64_t offset = chunk.memory.storage_offset();
  for (size_t number : chunk.items) {
    const at::IntArrayRef sizes = items_[number].slot->tensor.sizes();
    places.push_back(chunk.memory.as_strided(sizes, c10::contiguous_strides(sizes), offset));
    offset += places.back().numel();
  }
  return places;
}

void ValueSync::launch_one(Chunk chunk) {
  while (std::ranges::count_if(in_flight_, &Chunk::is_large) > 1) land_oldest();

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Item& first = items_[chunk.items.front()];
  const at::Tensor& like = first.slot->tensor;
  chunk.memory =
      (chunk.is_large ? large_ : small_).get(chunk.block, chunk.numel, like.scalar_type());
  if (is_source(first)) {
    std::vector<at::Tensor> values;
    for (size_t number : chunk.items) values.push_back(items_[number].slot->tensor);
    at::_foreach_copy_(places(chunk), values);
  }
  chunk.flight = transport_.broadcast(chunk.memory, first.source);
  in_flight_.push_back(std::move(chunk));
}

void ValueSync::land_oldest() {
  const Chunk chunk = std::move(in_flight_.front());
  in_flight_.pop_front();
  chunk.flight->wait();
  if (is_source(items_[chunk.items.front()])) return;

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const std::vector<at::Tensor> received = places(chunk);
  std::vector<at::Tensor> targets, values;
  for (size_t i = 0; i < received.size(); ++i) {
    const Item& item = items_[chunk.items[i]];
    const at::Tensor& tensor = item.slot->tensor;
    memory_.attempt([&] {
      if (item.compare && !has_same_bits(tensor, received[i])) differed_.push_back(chunk.items[i]);
    });
    if (kernels::is_plain(tensor) && tensor.is_non_overlapping_and_dense()) {
      targets.push_back(tensor.variable_data());  // On a card, the copy would bump its version.
      values.push_back(received[i]);
    } else {
      copy_into_expanded(tensor, received[i]);
    }
  }
  if (!targets.empty()) at::_foreach_copy_(targets, values);
}

void ValueSync::sync_sparse(size_t number) {
  const Item& item = items_[number];
  at::Tensor tensor = item.slot->tensor;
  const SparseTerm term{is_source(item) ? tensor : at::Tensor(), tensor.sizes(),
                        tensor.scalar_type(), tensor.device()};
  int64_t bytes = 0;
  const at::Tensor value = sum_sparse({&term, 1}, 1, transport_, memory_, bytes).front();
  memory_.attempt([&] {
    if (item.compare) {
      const at::Tensor difference = tensor.detach().to_sparse().sub(value.to_sparse()).coalesce();
      if (difference._values().any().item<bool>()) differed_.push_back(number);
    }
    assign_sparse(tensor, value);
  });
}

std::vector<size_t> ValueSync::finish() {
  while (!in_flight_.empty()) land_oldest();
  return std::move(differed_);
}

}  // namespace bucketred
