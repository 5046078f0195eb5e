#include "shard/unit.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <limits>

#include "comm/packer.h"

namespace bucketred {

Unit::Unit(std::vector<ShardSpec> cuts, int rank, at::ScalarType type, c10::Device device)
    : cuts(std::move(cuts)), rank(rank), type(type), device(device) {
  constexpr int64_t kStep = 64;  // Kernels choose their path, and so their bits, by alignment.
  shares = lay_out_shares(this->cuts, std::numeric_limits<int64_t>::max()).at(0);
  for (const ShardSpec& cut : this->cuts) {
    offsets.push_back((numel + kStep - 1) / kStep * kStep);
    numel = offsets.back() + cut.numel;
  }
}

at::Tensor Unit::slice_of(size_t member) const {
  const auto is_it = [&](const Run& run) { return run.member == member && run.rank == rank; };
  const auto run = std::ranges::find_if(shares.runs, is_it);
  const bool has_one = run != shares.runs.end();
  return share.variable_data().narrow(0, has_one ? run->offset : 0, has_one ? run->numel : 0);
}

at::Tensor Unit::allocate(int64_t elements, c10::Device where) const {
  const c10::InferenceMode normal_tensors(false);
  return at::empty({elements}, at::TensorOptions(where).dtype(type));
}

void Unit::allocate_share(bool is_offloaded) {
  const auto host = at::TensorOptions(type).pinned_memory(true);
  const bool is_away = is_offloaded && !device.is_cpu();
  share = (is_away ? at::empty({shares.share}, host) : allocate(shares.share, device)).zero_();
}

void Unit::unpack(const at::Tensor& from, std::optional<int> owner, const at::Tensor& whole) const {
  Packer packer(from, {}, nullptr, kernels::Launcher::cached);
  for (const Run& run : shares.runs) {
    if (owner && run.rank != *owner) continue;
    const int64_t offset = run.offset + (owner ? 0 : run.rank * shares.share);
    packer.add_run(whole, place_of(run), {offset, run.numel});
  }
  packer.unpack();
}

bool Unit::needs_no_unpacking() const {
  return std::ranges::all_of(shares.runs, [&](const Run& run) {
    return place_of(run) == run.rank * shares.share + run.offset;
  });
}

}  // namespace bucketred
