#include "comm/sliced_bucket.h"

#include "kernels/sum.h"

namespace bucketred {
namespace {

char* address_in(const at::Tensor& tensor, int64_t element) {
  return static_cast<char*>(tensor.data_ptr()) + element * tensor.element_size();
}

}  // namespace

Packer SlicedBucket::packer(const at::Tensor& memory, const RunFilter& is_chosen) const {
  Packer packer(memory, {}, nullptr, kernels::Launcher::cached);
  const int64_t stride = memory.numel() > layout.share ? layout.share : 0;
  for (const Run& run : layout.runs) {
    if (!is_chosen(run)) continue;
    packer.add_run(wholes[run.member], run.start, {run.rank * stride + run.offset, run.numel});
  }
  return packer;
}

// All that no tensor fills is zeroed: the places of undefined ones, and the padding.
void ReduceScatterBucket::pack(Transport& transport, RunFilter may_skip) {
  const int ranks = transport.size();
  rank = transport.rank();
  scaling = Scaling::of(/*has_fused_sum=*/may_skip != nullptr, is_cast, wire, ranks);
  if (may_skip && !flag_sink && scaling.before == 1) {
    skips = [this, may_skip](const Run& run) {
      return wholes[run.member].scalar_type() == wire && may_skip(run);
    };
  }
  buffer = transport.allocate(ranks * layout.share, wire, device);

  Packer packer(buffer, scaling, flag_sink, kernels::Launcher::cached);
  std::vector<int64_t> filled(ranks);
  const auto zero_up_to = [&](int owner, int64_t end) {
    packer.add_zeros({owner * layout.share + filled[owner], end - filled[owner]});
  };
  for (const Run& run : layout.runs) {
    if (!wholes[run.member].defined()) continue;
    zero_up_to(run.rank, run.offset);
    filled[run.rank] = run.offset + run.numel;
    if (is_skipped(run)) continue;
    packer.add_run(wholes[run.member], run.start, {run.rank * layout.share + run.offset, run.numel},
                   owners[run.member]);
  }
  for (int owner = 0; owner < ranks; ++owner) zero_up_to(owner, layout.share);
  packer.pack();
}

void ReduceScatterBucket::unpack(c10::function_ref<Slice(size_t)> slice_of) const {
  const at::Tensor sums = share(rank);
  std::vector<Slice> slices(wholes.size());
  Packer overwritten(sums, scaling), added(sums, scaling);
  for (const Run& run : layout.runs) {
    if (run.rank != rank) continue;
    const Slice& slice = slices[run.member] = slice_of(run.member);
    const int64_t start = run.start - slice.start;
    if (!addends.empty()) {
      const bool is_final = !slice.adds && slice.tensor.scalar_type() == wire && scaling.after == 1;
      void* target = is_final ? address_in(slice.tensor, start) : address_in(sums, run.offset);
      std::vector<kernels::Addend> values;  // By rank, so that every transport gives the same bits.
      for (const at::Tensor& each : addends) {
        values.push_back({address_in(each, run.offset), scaling.during});
      }
      if (is_skipped(run)) values[rank].values = address_in(wholes[run.member], run.start);
      kernels::sum(kernels::type_of(buffer).value(), values, {&target, 1},
                   run.numel * buffer.element_size());
      if (is_final) continue;
    }
    (slice.adds ? added : overwritten).add_run(slice.tensor, start, {run.offset, run.numel});
  }
  overwritten.unpack();
  added.unpack(kernels::Mode::add);
}

}  // namespace bucketred
