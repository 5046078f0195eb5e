#pragma once

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include "comm/packer.h"
#include "core/shard_spec.h"

namespace bucketred {

// Parameters of one type and device that are gathered together. The *whole* unit has them end to
// end. A rank's *share* has its slices of them, cut as their gradients are. Its layout never
// changes, so any thread may read it.
//
// Quantised weights and their scales have no gradients, and make up units of bytes, whatever their
// types: a layer then takes one gather, and no kernel takes packed bits for floats.
struct Unit {
  Unit(std::vector<ShardSpec> cuts, int rank, at::ScalarType type, c10::Device device)
      : cuts(std::move(cuts)), rank(rank), type(type), device(device) {
    constexpr int64_t kStep = 64;  // Kernels choose their path, and so their bits, by alignment.
    shares = lay_out_shares(this->cuts, INT64_MAX).at(0);
    for (const ShardSpec& cut : this->cuts) {
      offsets.push_back((numel + kStep - 1) / kStep * kStep);
      numel = offsets.back() + cut.numel;
    }
  }

  int ranks() const { return cuts.front().ranks; }
  int64_t width() const { return static_cast<int64_t>(c10::elementSize(type)); }
  int64_t bytes() const { return numel * width(); }

  // Where a run lies in the whole.
  int64_t place_of(const Run& run) const { return offsets[run.member] + run.start; }

  // This rank's slice of a member, in the share's memory.
  at::Tensor slice_of(size_t member) const {
    const auto is_it = [&](const Run& run) { return run.member == member && run.rank == rank; };
    const auto run = std::ranges::find_if(shares.runs, is_it);
    const bool has_one = run != shares.runs.end();
    return share.variable_data().narrow(0, has_one ? run->offset : 0, has_one ? run->numel : 0);
  }

  at::Tensor allocate(int64_t elements, c10::Device where) const {
    const c10::InferenceMode normal_tensors(false);
    return at::empty({elements}, at::TensorOptions(where).dtype(type));
  }

  // Gives it a share in ordinary memory, or in the host's, pinned beside a device.
  void allocate_share(bool is_offloaded) {
    const auto host = at::TensorOptions(type).pinned_memory(true);
    const bool is_away = is_offloaded && !device.is_cpu();
    share = (is_away ? at::empty({shares.share}, host) : allocate(shares.share, device)).zero_();
  }

  // Copies the runs of `owner` from its share into the whole, or those of all ranks from theirs.
  void unpack(const at::Tensor& from, std::optional<int> owner, const at::Tensor& whole) const {
    Packer packer(from, {}, nullptr, kernels::Launcher::cached);
    for (const Run& run : shares.runs) {
      if (owner && run.rank != *owner) continue;
      const int64_t offset = run.offset + (owner ? 0 : run.rank * shares.share);
      packer.add_run(whole, place_of(run), {offset, run.numel});
    }
    packer.unpack();
  }

  // Whether the shares of all ranks, end to end, are the whole as they are.
  bool needs_no_unpacking() const {
    return std::ranges::all_of(shares.runs, [&](const Run& run) {
      return place_of(run) == run.rank * shares.share + run.offset;
    });
  }

  std::vector<ShardSpec> cuts;
  int rank;
  at::ScalarType type;
  c10::Device device;
  Shares shares;
  std::vector<int64_t> offsets;  // Of the members in the whole.
  int64_t numel = 0;
  at::Tensor share;
};

using Units = std::vector<Unit>;

}  // namespace bucketred
