#include "comm/packer.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_foreach_copy.h>

#include <numeric>

#include "comm/streams.h"

namespace bucketred {

at::IntArrayRef Packer::row_major(int64_t dims) {
  static constexpr auto kAscending = [] {
    std::array<int64_t, 64> order{};
    std::iota(order.begin(), order.end(), 0);
    return order;
  }();
  return at::IntArrayRef(kAscending).slice(0, dims);
}

void Packer::push(const kernels::Piece& piece, const void* owner) {
  pieces_.push_back(piece);
  if (flag_sink_) owners_.push_back(owner);
}

void Packer::add(const at::Tensor& tensor, Extent place, at::IntArrayRef order, const void* owner) {
  if (!tensor.defined()) return add_zeros(place);
  if (tensor.layout() == at::kStrided) {
    return push({&tensor, place.offset, place.numel, order}, owner);
  }
  Streams::use(tensor);
  add(*densified_.emplace_back(std::make_shared<at::Tensor>(tensor.to_dense())), place, order,
      owner);
}

void Packer::append(const at::Tensor& tensor) {
  const int64_t end = pieces_.empty() ? 0 : pieces_.back().offset + pieces_.back().numel;
  add(tensor, {end, tensor.numel()}, row_major(tensor.dim()));
}

void Packer::add_run(const at::Tensor& tensor, int64_t start, Extent place, const void* owner) {
  push({&tensor, place.offset, place.numel, {}, start}, owner);
}

void Packer::add_zeros(Extent place) {
  if (place.numel > 0) push({nullptr, place.offset, place.numel, {}}, nullptr);
}

void Packer::add_padding(const BucketPlan& plan) {
  int64_t end = 0;
  for (const Member& member : plan.members) {
    add_zeros({end, member.offset - end});
    end = member.offset + member.numel;
  }
}

void Packer::clear() {
  pieces_.clear();
  owners_.clear();
  densified_.clear();
}

void Packer::record_stream() const {
  if (buffer_.is_cpu()) return;
  Streams::use(buffer_);
  const at::Tensor* last = nullptr;  // A tensor may have a run for each rank.
  for (const kernels::Piece& piece : pieces_) {
    if (piece.tensor && std::exchange(last, piece.tensor) != piece.tensor) Streams::use(*last);
  }
}

void Packer::pack() const {
  record_stream();
  if (!flag_sink_) {
    return kernels::move(kernels::Mode::pack, pieces_, buffer_, scaling_.before, launcher_);
  }
  kernels::Flags flags = kernels::pack_with_flags(pieces_, buffer_, scaling_.before, launcher_);
  std::vector<const void*> owners;
  for (size_t piece : flags.pieces) owners.push_back(owners_[piece]);
  flag_sink_->add(std::move(flags.nonfinite), std::move(owners));
}

void Packer::unpack(kernels::Mode mode) const {
  if (pieces_.empty()) return;
  record_stream();
  kernels::move(mode, pieces_, buffer_, scaling_.after, launcher_);
}

at::Tensor Packer::place_of(const kernels::Piece& piece) const {
  const at::IntArrayRef sizes = piece.tensor->sizes();
  return buffer_.as_strided(sizes, kernels::dense_strides(sizes, piece.order),
                            buffer_.storage_offset() + piece.offset);
}

// The kernels take only floats, and may change a NaN's bits, so this copies with ATen.
Work Packer::broadcast(Transport& transport, int source, Inspector inspect) const {
  if (transport.rank() != source) {
    return transport.broadcast(buffer_, source).then([*this, inspect] { copy_out(inspect); });
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<at::Tensor> places, tensors;
  for (const kernels::Piece& piece : pieces_) {
    places.push_back(place_of(piece));
    tensors.push_back(*piece.tensor);
  }
  at::_foreach_copy_(places, tensors);
  return transport.broadcast(buffer_, source);
}

void Packer::copy_out(const Inspector& inspect) const {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<at::Tensor> places, tensors;
  for (size_t number = 0; number < pieces_.size(); ++number) {
    at::Tensor tensor = *pieces_[number].tensor, place = place_of(pieces_[number]);
    if (inspect) inspect(number, place);
    if (kernels::is_plain(tensor) && tensor.is_non_overlapping_and_dense()) {
      places.push_back(place);
      tensors.push_back(tensor.variable_data());  // On a card, the copy would bump its version.
      continue;
    }
    // An expanded tensor cannot be written as a whole, but its one real row can.
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (tensor.stride(dim) != 0 || tensor.size(dim) < 2) continue;
      tensor = tensor.narrow(dim, 0, 1);
      place = place.narrow(dim, 0, 1);
    }
    tensor.copy_(place);
  }
  if (!tensors.empty()) at::_foreach_copy_(tensors, places);
}

Work all_reduce_mean(Transport& transport, std::vector<at::Tensor> tensors, int divisor) {
  const auto kept = std::make_shared<const std::vector<at::Tensor>>(std::move(tensors));
  const at::ScalarType type = kept->at(0).scalar_type();
  const c10::Device device = kept->front().device();
  int64_t numel = 0;
  for (const at::Tensor& tensor : *kept) numel += tensor.numel();
  Packer packer(transport.allocate(numel, type, device),
                Scaling::of(transport.has_fused_sum(device), /*is_cast=*/false, type, divisor));
  for (const at::Tensor& tensor : *kept) packer.append(tensor);
  packer.pack();
  return packer.all_reduce(transport).then([packer, kept] { packer.unpack(); });
}

}  // namespace bucketred
