#include "zero/weights.h"

#include <ATen/ops/empty.h>

#include "kernels/pack.h"
#include "zero/messages.h"

namespace bucketred {
namespace {

// A parameter's elements in row-major order: the parameter itself, or a copy that goes back into
// it.
struct Rows {
  explicit Rows(const at::Tensor& parameter) : parameter(parameter), flat(parameter) {
    if (kernels::is_plain(parameter) && parameter.is_contiguous()) return;
    flat = at::empty(parameter.sizes(), parameter.options()).copy_(parameter);
  }

  void finish() const {
    if (!flat.is_same(parameter)) parameter.copy_(flat);
  }

  at::Tensor parameter, flat;
};

// One bucket of weights on its way to all ranks.
class Gather {
 public:
  Gather(Transport& transport, Shares shares, std::span<const Rows> members)
      : rank_(transport.rank()),
        shares_(std::move(shares)),
        members_(members.begin(), members.end()),
        goes_in_pairs_(transport.goes_in_pairs(members.front().parameter.device())) {
    const at::Tensor& like = members.front().parameter;
    all_ = transport.allocate(shares_.share * transport.size(), like.scalar_type(), like.device());
    move(kernels::Mode::pack);
    flight_ = goes_in_pairs_ ? send_in_pairs(transport) : transport.gather(share_of(rank_), all_);
  }

  void land() {
    flight_->wait();
    move(kernels::Mode::unpack);
    for (const Rows& member : members_) member.finish();
  }

 private:
  at::Tensor share_of(int rank) const {
    return all_.narrow(0, rank * shares_.share, shares_.share);
  }

  std::unique_ptr<Flight> send_in_pairs(Transport& transport) const {
    Messages shares;
    for (int rank = 0; rank < transport.size(); ++rank) {
      const auto in_place = [&](const Run& run) { return &members_[run.member].flat; };
      shares.push_back(messages_of(shares_, rank, share_of(rank), in_place));
    }
    return transport.exchange(Messages(shares.size(), shares[rank_]), shares);
  }

  // It packs this rank's runs, and unpacks those of the others.
  void move(kernels::Mode mode) const {
    std::vector<kernels::Piece> pieces;
    for (const Run& run : shares_.runs) {
      if ((run.rank == rank_) != (mode == kernels::Mode::pack)) continue;
      if (goes_in_pairs_ && is_long(run, all_)) continue;
      const int64_t offset = run.rank * shares_.share + run.offset;
      pieces.push_back({&members_[run.member].flat, offset, run.numel, {}, run.start});
    }
    kernels::move(mode, pieces, all_, 1, kernels::Launcher::cached);
  }

  int rank_;
  Shares shares_;
  std::vector<Rows> members_;
  bool goes_in_pairs_;
  at::Tensor all_;
  std::unique_ptr<Flight> flight_;
};

// The fp32 gradients that one call of the optimizer needs on a rank come to about a cap.
size_t end_of_chunk(std::span<const std::shared_ptr<Shard>> shards, size_t begin,
                    const Lane& lane) {
  constexpr int64_t kSmallestBytes = 256 << 10;
  const at::Tensor& first = shards[begin]->parameter();
  size_t end = begin;
  for (int64_t numel = 0; end < shards.size(); ++end) {
    const at::Tensor& next = shards[end]->parameter();
    if (next.dtype() != first.dtype() || next.device() != first.device()) break;
    numel += next.numel();
    if (end > begin && 4 * numel / lane.transport.size() > std::max(kSmallestBytes, lane.cap))
      break;
  }
  return end;
}

}  // namespace

void update_weights(std::span<const std::shared_ptr<Shard>> shards, const Lane& lane,
                    const StepSlices& step) {
  std::unique_ptr<Gather> in_flight;
  for (size_t begin = 0, end; begin < shards.size(); begin = end) {
    end = end_of_chunk(shards, begin, lane);
    step(begin, end);
    std::vector<Rows> members;
    std::vector<Cut> cuts;
    for (const auto& shard : shards.subspan(begin, end - begin)) {
      // A graph that has saved the parameter must notice, as after any optimizer's step.
      shard->parameter().unsafeGetTensorImpl()->bump_version();
      if (lane.transport.size() == 1) continue;
      members.emplace_back(shard->parameter());
      cuts.push_back(shard->cut());
    }
    if (members.empty()) continue;
    for (Shares& shares : lane.lay_out(cuts, members.front().parameter.scalar_type())) {
      const auto theirs = std::span(members).subspan(shares.first_member, shares.members);
      auto next = std::make_unique<Gather>(lane.transport, std::move(shares), theirs);
      if (const auto last = std::exchange(in_flight, std::move(next))) last->land();
    }
  }
  if (in_flight) in_flight->land();
}

}  // namespace bucketred
