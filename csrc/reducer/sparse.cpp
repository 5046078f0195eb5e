#include "reducer/sparse.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <bit>

#include "comm/streams.h"

namespace bucketred {
namespace {

// Concatenates each rank's `counts[rank]` rows. They travel padded to the longest.
class RowGather {
 public:
  RowGather(const at::Tensor& mine, std::span<const uint64_t> counts, c10::DimVector row_shape,
            at::ScalarType type, c10::Device device, Transport& transport)
      : counts_(counts), shape_(std::move(row_shape)) {
    const int64_t width = c10::multiply_integers(shape_);
    const auto longest = static_cast<int64_t>(std::ranges::max(counts));
    shape_.insert(shape_.begin(), {transport.size(), longest});
    sent_ = transport.allocate(longest * width, type, device).zero_();
    if (mine.defined()) sent_.narrow(0, 0, mine.numel()).view(mine.sizes()).copy_(mine);
    all_ = transport.allocate(sent_.numel() * transport.size(), type, device);
  }

  // Returns the bytes sent.
  int64_t run(Transport& transport) const {
    transport.all_gather(sent_, all_).wait();
    return static_cast<int64_t>(sent_.nbytes());
  }

  at::Tensor rows() const {
    const at::Tensor by_rank = all_.view(shape_);
    std::vector<at::Tensor> rows;
    for (int64_t rank = 0; rank < std::ssize(counts_); ++rank) {
      rows.push_back(by_rank[rank].narrow(0, 0, static_cast<int64_t>(counts_[rank])));
    }
    return at::cat(rows);
  }

 private:
  std::span<const uint64_t> counts_;
  c10::DimVector shape_;
  at::Tensor sent_, all_;
};

at::Tensor add_up(const SparseInput& input, const at::Tensor& indices, at::Tensor values,
                  double scale) {
  if (scale != 1) values = values.to(at::toOpMathType(input.type)).mul_(scale);
  return at::_sparse_coo_tensor_unsafe(indices.t().contiguous(), values, input.shape,
                                       values.options().layout(at::kSparse))
      .coalesce()
      .to(input.type);
}

}  // namespace

std::vector<at::Tensor> sum_sparse(std::span<const SparseInput> inputs, double scale,
                                   Transport& transport, MemoryCheck& memory, int64_t& bytes) {
  // For each input: the set of sparse dimension counts, the set of layouts, and each rank's rows.
  const size_t stride = 2 + transport.size();
  std::vector<uint64_t> words(inputs.size() * stride);
  std::vector<at::Tensor> coordinates(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor& mine = inputs[i].mine;
    if (!mine.defined()) continue;
    memory.attempt(
        [&] { coordinates[i] = mine.is_sparse() ? mine.detach() : mine.detach().to_sparse(); });
    if (!coordinates[i].defined()) continue;
    Streams::use(coordinates[i]);
    words[i * stride] = uint64_t{1} << std::min<int64_t>(coordinates[i].sparse_dim(), 63);
    words[i * stride + 1] = uint64_t{1} << static_cast<int>(mine.layout());
    words[i * stride + 2 + transport.rank()] = coordinates[i]._nnz();
  }
  transport.channel().all_reduce_or({"the sum of sparse gradients"}, words);

  std::vector<at::Tensor> sums(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::span<const uint64_t> record = std::span(words).subspan(i * stride, stride);
    if (!std::has_single_bit(record[0])) continue;
    const SparseInput& input = inputs[i];
    std::optional<RowGather> indices, values;
    memory.attempt([&] {
      const at::Tensor& mine = coordinates[i];
      const int64_t sparse_dims = std::countr_zero(record[0]);
      indices.emplace(mine.defined() ? mine._indices().t() : mine, record.subspan(2),
                      c10::DimVector{sparse_dims}, at::kLong, input.device, transport);
      values.emplace(mine.defined() ? mine._values() : mine, record.subspan(2),
                     c10::DimVector(input.shape.slice(sparse_dims)), input.type, input.device,
                     transport);
    });
    if (!memory.agree(transport.channel())) break;
    bytes += indices->run(transport);
    bytes += values->run(transport);
    memory.attempt([&] {
      sums[i] = add_up(input, indices->rows(), values->rows(), scale);
      for (const at::Layout layout : {at::kSparseCsr, at::kSparseCsc}) {
        if (record[1] == uint64_t{1} << static_cast<int>(layout))
          sums[i] = sums[i].to_sparse(layout);
      }
    });
  }
  if (!memory.agree(transport.channel())) sums.assign(sums.size(), {});
  return sums;
}

void assign_sparse(at::Tensor& target, const at::Tensor& value) {
  if (!target.defined() || target.layout() != value.layout()) {
    target = value;
  } else if (target.is_sparse()) {
    target.set_data(value);
  } else {
    target.resize_as_sparse_(value).copy_(value);
  }
}

}  // namespace bucketred
