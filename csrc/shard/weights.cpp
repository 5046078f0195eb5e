#include "shard/weights.h"

#include "autograd/marker.h"
#include "kernels/pack.h"
#include "reducer/scratch.h"
#include "shard/messages.h"
#include "shard/sharded_param.h"

namespace bucketred {
namespace {

// A parameter's elements in row-major order: the parameter itself, or a copy that goes back into
// it.
struct Rows {
  static int64_t bytes_to_copy(const at::Tensor& parameter) {
    constexpr int64_t kStep = 64;
    if (kernels::is_plain(parameter) && parameter.is_contiguous()) return 0;
    return (parameter.numel() * parameter.element_size() + kStep - 1) / kStep * kStep;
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
  Gather(Transport& transport, Shares shares, at::Tensor bucket, std::span<const Rows> members,
         size_t ending)
      : transport_(transport),
        ending_(ending),
        reach_(transport.reach(members.front().parameter.device())),
        shares_(std::move(shares)),
        members_(members.begin(), members.end()),
        bucket_(std::move(bucket)) {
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

  std::unique_ptr<Work> send_in_pairs() const {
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
  std::unique_ptr<Work> flight_;
};

// The fp32 gradients that one call of the optimizer needs on a rank come to about a cap.
size_t end_of_chunk(std::span<const std::shared_ptr<Shard>> shards, size_t begin,
                    const ParamGroup& param_group) {
  constexpr int64_t kSmallestBytes = 256 << 10;
  const at::Tensor& first = shards[begin]->parameter();
  size_t end = begin;
  for (int64_t numel = 0; end < shards.size(); ++end) {
    const at::Tensor& next = shards[end]->parameter();
    if (next.dtype() != first.dtype() || next.device() != first.device()) break;
    numel += next.numel();
    if (end > begin &&
        4 * numel / param_group.transport.size() > std::max(kSmallestBytes, param_group.cap))
      break;
  }
  return end;
}

// What steps in one call of the optimizer, and how it is then gathered.
struct Chunk {
  struct Bucket {
    Shares shares;
    int64_t numel;
    Scratch::Number block;
  };

  size_t begin, end;
  std::vector<at::Tensor> gathered = {};
  std::vector<Bucket> buckets = {};
  Scratch::Number rows_block = 0;
};

// All memory is allocated ahead: once a slice has stepped, there is no way back.
class Update {
 public:
  Update(std::span<const std::shared_ptr<Shard>> shards, const ParamGroup& param_group)
      : shards_(shards), param_group_(param_group) {
    for (size_t begin = 0; begin < shards.size(); begin = chunks_.back().end) {
      add_chunk(begin, end_of_chunk(shards, begin, param_group));
    }
  }

  bool needs_memory() const { return !buckets_.is_empty() || !shown_buckets_.is_empty(); }

  void allocate() {
    for (Scratch* scratch : {&buckets_, &shown_buckets_, &rows_})
      scratch->allocate(param_group_.transport);
  }

  void run(const StepSlices& step) {
    std::unique_ptr<Gather> in_flight;
    for (Chunk& chunk : chunks_) {
      step(chunk.begin, chunk.end);
      for (const auto& shard : shards_.subspan(chunk.begin, chunk.end - chunk.begin)) {
        // A graph that has saved the parameter must notice, as after any optimizer's step.
        shard->parameter().unsafeGetTensorImpl()->bump_version();
      }
      const std::vector<Rows> members = rows_of(chunk);
      for (auto bucket = chunk.buckets.begin(); bucket != chunk.buckets.end(); ++bucket) {
        const size_t first = bucket->shares.first_member;
        const auto theirs = std::span(members).subspan(first, bucket->shares.members);
        const size_t after =
            bucket + 1 == chunk.buckets.end() ? members.size() : bucket[1].shares.first_member;
        const at::Tensor& like = chunk.gathered.front();
        auto next = std::make_unique<Gather>(
            param_group_.transport, std::move(bucket->shares),
            scratch_for(like).get(bucket->block, bucket->numel, like.scalar_type()), theirs,
            std::min(theirs.size(), after - first));
        if (const auto last = std::exchange(in_flight, std::move(next))) last->land();
      }
    }
    if (in_flight) in_flight->land();
  }

 private:
  bool is_shown(const at::Tensor& like) const {
    return param_group_.transport.reach(like.device()) == Transport::Reach::views;
  }

  Scratch& scratch_for(const at::Tensor& like) {
    return is_shown(like) ? shown_buckets_ : buckets_;
  }

  void add_chunk(size_t begin, size_t end) {
    Chunk& chunk = chunks_.emplace_back(Chunk{begin, end});
    std::vector<ShardSpec> cuts;
    int64_t copied = 0;
    for (const auto& shard : shards_.subspan(begin, end - begin)) {
      if (param_group_.transport.size() == 1 || home_of(shard->parameter())) continue;
      chunk.gathered.push_back(shard->parameter());
      cuts.push_back(shard->cut());
      copied += Rows::bytes_to_copy(shard->parameter());
    }
    if (cuts.empty()) return;
    const at::Tensor& like = chunk.gathered.front();
    if (copied > 0) chunk.rows_block = rows_.request(copied, like.device());
    for (Shares& shares : param_group_.lay_out(cuts, like.scalar_type())) {
      const int64_t numel = shares.share * (is_shown(like) ? 1 : param_group_.transport.size());
      const auto block = scratch_for(like).request(numel * like.element_size(), like.device());
      chunk.buckets.push_back({std::move(shares), numel, block});
    }
  }

  std::vector<Rows> rows_of(const Chunk& chunk) const {
    std::vector<Rows> members;
    int64_t offset = 0;
    for (const at::Tensor& parameter : chunk.gathered) {
      Rows& rows = members.emplace_back(Rows{parameter, parameter});
      const int64_t bytes = Rows::bytes_to_copy(parameter);
      if (bytes == 0) continue;
      rows.flat = rows_.get(chunk.rows_block, parameter.numel(), parameter.scalar_type(), offset)
                      .view(parameter.sizes())
                      .copy_(parameter);
      offset += bytes;
    }
    return members;
  }

  const std::span<const std::shared_ptr<Shard>> shards_;
  const ParamGroup& param_group_;
  std::vector<Chunk> chunks_;

  // Two are under way at a time. The others may read one that was shown until the next has been.
  Scratch buckets_{2}, shown_buckets_{3}, rows_{2};
};

}  // namespace

void update_weights(std::span<const std::shared_ptr<Shard>> shards, const ParamGroup& param_group,
                    const StepSlices& step, MemoryCheck& memory) {
  const autograd::Marker marker("bucketred::step and gather");
  Update update(shards, param_group);
  memory.attempt([&] { update.allocate(); });
  if (!update.needs_memory() || memory.agree(param_group.transport.channel())) update.run(step);
}

void broadcast_weights(const at::Tensor& flat, int source, const ParamGroup& param_group) {
  constexpr int64_t kSmallestBytes = 1 << 20;
  Transport& transport = param_group.transport;
  const int64_t most = std::max(kSmallestBytes, param_group.cap / 2) / flat.element_size();
  for (int64_t start = 0; start < flat.numel() && transport.size() > 1; start += most) {
    const at::Tensor part = flat.slice(0, start, start + most);
    const at::Tensor bucket = transport.allocate(part.numel(), flat.scalar_type(), flat.device());
    if (transport.rank() == source) bucket.copy_(part);
    transport.broadcast(bucket, source)->wait();
    if (transport.rank() != source) part.copy_(bucket);
  }
}

}  // namespace bucketred
