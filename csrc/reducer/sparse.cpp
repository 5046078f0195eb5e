#include "reducer/sparse.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <bit>

#include "reducer/streams.h"

namespace bucketred {
namespace {

// Concatenates each rank's `counts[rank]` rows. They travel padded to the longest.
at::Tensor gather_rows(const at::Tensor& mine, std::span<const uint64_t> counts,
                       c10::DimVector row_shape, at::ScalarType type, c10::Device device,
                       Transport& transport, int64_t& bytes) {
  const int64_t width = c10::multiply_integers(row_shape);
  const auto longest = static_cast<int64_t>(std::ranges::max(counts));
  const at::Tensor sent = transport.allocate(longest * width, type, device).zero_();
  if (mine.defined()) sent.narrow(0, 0, mine.numel()).view(mine.sizes()).copy_(mine);
  const at::Tensor all = transport.allocate(sent.numel() * transport.size(), type, device);
  transport.gather(sent, all)->wait();
  bytes += static_cast<int64_t>(sent.nbytes());

  row_shape.insert(row_shape.begin(), {transport.size(), longest});
  const at::Tensor by_rank = all.view(row_shape);
  std::vector<at::Tensor> rows;
  for (int rank = 0; rank < transport.size(); ++rank) {
    rows.push_back(by_rank[rank].narrow(0, 0, static_cast<int64_t>(counts[rank])));
  }
  return at::cat(rows);
}

at::Tensor sum_term(const SparseTerm& term, const at::Tensor& mine, int64_t sparse_dims,
                    std::span<const uint64_t> counts, double scale, Transport& transport,
                    int64_t& bytes) {
  const bool has = mine.defined();
  const at::Tensor indices = gather_rows(has ? mine._indices().t() : at::Tensor(), counts,
                                         {sparse_dims}, at::kLong, term.device, transport, bytes);
  at::Tensor values = gather_rows(has ? mine._values() : at::Tensor(), counts,
                                  c10::DimVector(term.shape.slice(sparse_dims)), term.type,
                                  term.device, transport, bytes);
  if (scale != 1) values = values.to(at::toOpMathType(term.type)).mul_(scale);
  return at::_sparse_coo_tensor_unsafe(indices.t().contiguous(), values, term.shape,
                                       values.options().layout(at::kSparse))
      .coalesce()
      .to(term.type);
}

}  // namespace

std::vector<at::Tensor> sum_sparse(std::span<const SparseTerm> terms, double scale,
                                   Transport& transport, int64_t& bytes) {
  // For each term: the set of sparse dimension counts, the set of layouts, and each rank's rows.
  const size_t stride = 2 + transport.size();
  std::vector<uint64_t> words(terms.size() * stride);
  std::vector<at::Tensor> coordinates(terms.size());
  for (size_t i = 0; i < terms.size(); ++i) {
    const at::Tensor& mine = terms[i].mine;
    if (!mine.defined()) continue;
    coordinates[i] = mine.is_sparse() ? mine.detach() : mine.detach().to_sparse();
    Streams::use(coordinates[i]);
    words[i * stride] = uint64_t{1} << std::min<int64_t>(coordinates[i].sparse_dim(), 63);
    words[i * stride + 1] = uint64_t{1} << static_cast<int>(mine.layout());
    words[i * stride + 2 + transport.rank()] = coordinates[i]._nnz();
  }
  transport.channel().merge(words);

  std::vector<at::Tensor> sums(terms.size());
  for (size_t i = 0; i < terms.size(); ++i) {
    const std::span<const uint64_t> record = std::span(words).subspan(i * stride, stride);
    if (!std::has_single_bit(record[0])) continue;
    sums[i] = sum_term(terms[i], coordinates[i], std::countr_zero(record[0]), record.subspan(2),
                       scale, transport, bytes);
    for (const at::Layout layout : {at::kSparseCsr, at::kSparseCsc}) {
      if (record[1] == uint64_t{1} << static_cast<int>(layout)) sums[i] = sums[i].to_sparse(layout);
    }
  }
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
