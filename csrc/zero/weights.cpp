#include "zero/weights.h"

#include <ATen/ops/empty.h>

#include "autograd/marker.h"
#include "depot/hollow.h"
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
  // All but the first `ending` members go on in the next bucket.
  Gather(Transport& transport, Shares shares, std::span<const Rows> members, size_t ending)
      : transport_(transport),
        ending_(ending),
        reach_(transport.reach(members.front().parameter.device())),
        shares_(std::move(shares)),
        members_(members.begin(), members.end()) {
    const at::Tensor& like = members.front().parameter;
    const int64_t numel = shares_.share * (reach_ == Reach::views ? 1 : transport.size());
    bucket_ = transport.allocate(numel, like.scalar_type(), like.device());
    const at::Tensor mine = reach_ == Reach::views ? bucket_ : share_of(transport.rank());
    move(kernels::Mode::pack, mine,
         [&](const Run& run) { return run.rank == transport.rank() ? run.offset : kLeftOut; });
    if (reach_ == Reach::pairs) flight_ = send_in_pairs();
    if (reach_ == Reach::collectives) flight_ = transport.gather(mine, bucket_);
  }

  void land() {
    const int self = transport_.rank();
    if (flight_) {
      flight_->wait();
      move(kernels::Mode::unpack, bucket_, [&](const Run& run) {
        return run.rank != self ? run.rank * shares_.share + run.offset : kLeftOut;
      });
    } else {
      const std::vector<at::Tensor> views = transport_.show(bucket_);
      for (int rank = 0; rank < transport_.size(); ++rank) {
        if (rank == self) continue;
        move(kernels::Mode::unpack, views[rank],
             [&](const Run& run) { return run.rank == rank ? run.offset : kLeftOut; });
      }
    }
    for (const Rows& member : std::span(members_).first(ending_)) member.finish();
  }

 private:
  using Reach = Transport::Reach;
  static constexpr int64_t kLeftOut = -1;

  at::Tensor share_of(int rank) const {
    return bucket_.narrow(0, rank * shares_.share, shares_.share);
  }

  std::unique_ptr<Flight> send_in_pairs() const {
    const auto in_place = [&](const Run& run) { return &members_[run.member].flat; };
    Messages shares;
    for (int rank = 0; rank < transport_.size(); ++rank) {
      shares.push_back(messages_of(shares_, rank, share_of(rank), in_place));
    }
    return transport_.exchange(Messages(shares.size(), shares[transport_.rank()]), shares);
  }

  template <typename Locate>
  void move(kernels::Mode mode, const at::Tensor& buffer, const Locate& offset_of) const {
    std::vector<kernels::Piece> pieces;
    for (const Run& run : shares_.runs) {
      const int64_t offset = offset_of(run);
      if (offset == kLeftOut || (reach_ == Reach::pairs && is_long(run, buffer))) continue;
      pieces.push_back({&members_[run.member].flat, offset, run.numel, {}, run.start});
    }
    kernels::move(mode, pieces, buffer, 1, kernels::Launcher::cached);
  }

  Transport& transport_;
  size_t ending_;
  Transport::Reach reach_;
  Shares shares_;
  std::vector<Rows> members_;
  at::Tensor bucket_;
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
  const autograd::Marker marker("bucketred::step and gather");
  std::unique_ptr<Gather> in_flight;
  for (size_t begin = 0, end; begin < shards.size(); begin = end) {
    end = end_of_chunk(shards, begin, lane);
    step(begin, end);
    std::vector<Rows> members;
    std::vector<Cut> cuts;
    for (const auto& shard : shards.subspan(begin, end - begin)) {
      // A graph that has saved the parameter must notice, as after any optimizer's step.
      shard->parameter().unsafeGetTensorImpl()->bump_version();
      if (lane.transport.size() == 1 || home_of(shard->parameter())) continue;
      members.emplace_back(shard->parameter());
      cuts.push_back(shard->cut());
    }
    if (members.empty()) continue;
    std::vector<Shares> buckets = lane.lay_out(cuts, members.front().parameter.scalar_type());
    for (auto shares = buckets.begin(); shares != buckets.end(); ++shares) {
      const auto theirs = std::span(members).subspan(shares->first_member, shares->members);
      const size_t after = shares + 1 == buckets.end() ? members.size() : shares[1].first_member;
      const size_t ending = std::min(theirs.size(), after - shares->first_member);
      auto next = std::make_unique<Gather>(lane.transport, std::move(*shares), theirs, ending);
      if (const auto last = std::exchange(in_flight, std::move(next))) last->land();
    }
  }
  if (in_flight) in_flight->land();
}

void broadcast_weights(const at::Tensor& flat, int source, const Lane& lane) {
  constexpr int64_t kSmallestBytes = 1 << 20;
  Transport& transport = lane.transport;
  const int64_t most = std::max(kSmallestBytes, lane.cap / 2) / flat.element_size();
  for (int64_t start = 0; start < flat.numel() && transport.size() > 1; start += most) {
    const at::Tensor part = flat.slice(0, start, start + most);
    const at::Tensor bucket = transport.allocate(part.numel(), flat.scalar_type(), flat.device());
    if (transport.rank() == source) bucket.copy_(part);
    transport.broadcast(bucket, source)->wait();
    if (transport.rank() != source) part.copy_(bucket);
  }
}

}  // namespace bucketred
