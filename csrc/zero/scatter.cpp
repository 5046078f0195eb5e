#include "zero/scatter.h"

#include "kernels/pack.h"
#include "reducer/streams.h"

namespace bucketred {

Scatter::Scatter(Lane& lane, Shares shares, std::span<const Member> members)
    : lane_(lane),
      shares_(std::move(shares)),
      members_(members.begin(), members.end()),
      scaling_(Scaling::of(lane.transport.takes_terms(device()), lane.is_cast,
                           members.front().shard->wire(), lane.transport.size())) {}

void Scatter::launch(bool is_early) {
  Transport& transport = lane_.transport;
  const int64_t share = shares_.share;
  const at::Tensor all =
      transport.allocate(share * transport.size(), members_.front().shard->wire(), device());

  // All that is not a gradient counts as zeros: the others' places, and the padding.
  std::vector<kernels::Piece> pieces;
  Term term{scaling_.during, {}};
  std::vector<int64_t> filled(transport.size());
  const auto fill_up_to = [&](int rank, int64_t end) {
    if (end == filled[rank]) return;
    const Extent blank{rank * share + filled[rank], end - filled[rank]};
    transport.takes_terms(device()) ? term.blanks.push_back(blank)
                                    : pieces.push_back({nullptr, blank.offset, blank.numel, {}});
  };
  for (const Run& run : shares_.runs) {
    const at::Tensor& gradient = members_[run.member].gradient;
    if (!gradient.defined()) continue;
    fill_up_to(run.rank, run.offset);
    pieces.push_back({&gradient, run.rank * share + run.offset, run.numel, {}, run.start});
    filled[run.rank] = run.offset + run.numel;
  }
  for (int rank = 0; rank < transport.size(); ++rank) fill_up_to(rank, share);
  for (const Member& member : members_) Streams::use(member.gradient);
  kernels::move(kernels::Mode::pack, pieces, all, scaling_.before, kernels::Launcher::cached);
  drop_gradients();

  mine_ = all.narrow(0, transport.rank() * share, share);
  flight_ = transport.scatter(all, mine_, term);
  ++lane_.buckets;
  lane_.early_buckets += is_early;
  lane_.bytes += static_cast<int64_t>(all.nbytes());
}

void Scatter::deliver() {
  std::vector<at::Tensor> slices(members_.size());
  std::vector<kernels::Piece> set, added;
  const int rank = lane_.transport.rank();
  for (const Run& run : shares_.runs) {
    if (run.rank != rank) continue;
    const Member& member = members_[run.member];
    const at::Tensor& slice = slices[run.member] = member.shard->gradient();
    Streams::use(slice);
    (member.adds ? added : set)
        .push_back({&slice, run.offset, run.numel, {}, run.start - member.shard->start()});
  }
  Streams::use(mine_);
  kernels::move(kernels::Mode::unpack, set, mine_, scaling_.after);
  kernels::move(kernels::Mode::add, added, mine_, scaling_.after);
}

void Scatter::drop_gradients() {
  for (Member& member : members_) member.gradient.reset();
}

}  // namespace bucketred
