// How a sharded wrapper's new weights reach all ranks.
#include "autograd/marker.h"
#include "comm/sliced_bucket.h"
#include "reducer/buffer_pool.h"
#include "reducer/memory_check.h"
#include "shard/shard_engine.h"
#include "shard/sharded_param.h"

namespace bucketred {
namespace {

// Slices are runs in row-major order, so any other parameter is gathered in a contiguous copy.
int64_t bytes_to_copy(const at::Tensor& parameter) {
  constexpr int64_t kStep = 64;
  if (kernels::is_plain(parameter) && parameter.is_contiguous()) return 0;
  return (parameter.numel() * parameter.element_size() + kStep - 1) / kStep * kStep;
}

// What steps in one call of the optimizer, and how it is then gathered.
struct Chunk {
  struct Bucket {
    Shares shares;
    int64_t numel;
    size_t block;
  };

  size_t begin, end;
  std::vector<at::Tensor> gathered = {};
  std::vector<Bucket> buckets = {};
  size_t copies_block = 0;
};

// All memory is allocated ahead: once a slice has stepped, there is no way back.
class Update {
 public:
  Update(std::span<const std::shared_ptr<Shard>> shards, const ParamGroup& param_group)
      : shards_(shards), param_group_(param_group) {
    for (size_t begin = 0; begin < shards.size(); begin = chunks_.back().end) add_chunk(begin);
  }

  // If `memory` fails, nothing has stepped.
  void run(const StepSlices& step, MemoryCheck& memory) {
    memory.attempt([&] {
      buffers_.allocate(param_group_.transport);
      copies_.allocate(param_group_.transport);
    });
    if (!buffers_.is_empty() && !memory.agree(param_group_.transport.channel())) return;
    Work in_flight;
    for (Chunk& chunk : chunks_) {
      step(chunk.begin, chunk.end);
      for (const auto& shard : shards_.subspan(chunk.begin, chunk.end - chunk.begin)) {
        // A graph that has saved the parameter must notice, as after any optimizer's step.
        shard->parameter().unsafeGetTensorImpl()->bump_version();
      }
      const std::vector<at::Tensor> wholes = make_contiguous(chunk);
      for (auto& [shares, numel, block] : chunk.buckets) {
        const auto members = std::span(wholes).subspan(shares.first_member, shares.members);
        const at::Tensor buffer = buffers_.get(block, numel, wholes.front().scalar_type());
        Work next = param_group_.transport.all_gather_slices(
            {std::move(shares), {members.begin(), members.end()}, buffer});
        std::exchange(in_flight, std::move(next)).wait();
      }
      in_flight = std::move(in_flight).then([&chunk, wholes] {
        for (size_t i = 0; i < wholes.size(); ++i) {
          if (!wholes[i].is_same(chunk.gathered[i])) chunk.gathered[i].copy_(wholes[i]);
        }
      });
    }
    in_flight.wait();
  }

 private:
  // The fp32 gradients that one call of the optimizer needs on a rank come to about a cap.
  size_t end_of_chunk(size_t begin) const {
    const int64_t most_bytes = std::max<int64_t>(256 << 10, param_group_.cap);
    const at::Tensor& first = shards_[begin]->parameter();
    size_t end = begin;
    for (int64_t numel = 0; end < shards_.size(); ++end) {
      const at::Tensor& next = shards_[end]->parameter();
      if (next.dtype() != first.dtype() || next.device() != first.device()) break;
      numel += next.numel();
      if (end > begin && 4 * numel / param_group_.transport.size() > most_bytes) break;
    }
    return end;
  }

  void add_chunk(size_t begin) {
    Chunk& chunk = chunks_.emplace_back(Chunk{begin, end_of_chunk(begin)});
    std::vector<ShardSpec> cuts;
    int64_t copied = 0;
    for (const auto& shard : shards_.subspan(begin, chunk.end - begin)) {
      if (param_group_.transport.size() == 1 || sharded_storage(shard->parameter())) continue;
      chunk.gathered.push_back(shard->parameter());
      cuts.push_back(shard->cut());
      copied += bytes_to_copy(shard->parameter());
    }
    if (cuts.empty()) return;
    const at::Tensor& like = chunk.gathered.front();
    if (copied > 0) chunk.copies_block = copies_.request(copied, like.device());
    const Transport::Staging staging = param_group_.transport.all_gather_staging(like.device());
    for (Shares& shares : param_group_.lay_out(cuts, like.scalar_type())) {
      const int64_t numel = shares.share * staging.shares;
      const size_t block =
          buffers_.request(numel * like.element_size(), like.device(), staging.buffers);
      chunk.buckets.push_back({std::move(shares), numel, block});
    }
  }

  std::vector<at::Tensor> make_contiguous(const Chunk& chunk) const {
    std::vector<at::Tensor> wholes = chunk.gathered;
    int64_t offset = 0;
    for (at::Tensor& whole : wholes) {
      const int64_t bytes = bytes_to_copy(whole);
      if (bytes == 0) continue;
      const at::Tensor copy =
          copies_.get(chunk.copies_block, whole.numel(), whole.scalar_type(), offset);
      whole = copy.view(whole.sizes()).copy_(whole);
      offset += bytes;
    }
    return wholes;
  }

  const std::span<const std::shared_ptr<Shard>> shards_;
  const ParamGroup& param_group_;
  std::vector<Chunk> chunks_;
  BufferPool buffers_, copies_;
};

}  // namespace

void update_weights(Group& group, WrapperId id, const std::vector<std::shared_ptr<Shard>>& shards,
                    const StepSlices& step) {
  const Group::Locked locked = group.lock_idle("optimizer.step()");
  const ParamGroup& param_group = ShardEngine::param_group(locked.state, id);
  MemoryCheck memory;
  group.run_collective(locked, [&] {
    const autograd::Marker marker("bucketred::step and gather");
    Update(shards, param_group).run(step, memory);
  });
  if (!memory.has_failed()) return;
  locked->clear_gradients();
  locked->voided = Voided::announced;
  memory.check(
      "No weight has changed, and this step's gradients are cleared on every rank: go on with the "
      "next batch.");
}

void broadcast_weights(Group& group, WrapperId id, const at::Tensor& flat, int source) {
  constexpr int64_t kSmallestBytes = 1 << 20;
  const Group::Locked locked = group.lock_idle("Writing sharded weights");
  const ParamGroup& param_group = ShardEngine::param_group(locked.state, id);
  Transport& transport = param_group.transport;
  const int64_t most = std::max(kSmallestBytes, param_group.cap / 2) / flat.element_size();
  group.run_collective(locked, [&] {
    for (int64_t start = 0; start < flat.numel() && transport.size() > 1; start += most) {
      const at::Tensor part = flat.slice(0, start, start + most);
      Packer packer(transport.allocate(part.numel(), flat.scalar_type(), flat.device()));
      packer.append(part);
      packer.broadcast(transport, source).wait();
      if (transport.rank() != source && !flat.is_inference())
        flat.unsafeGetTensorImpl()->bump_version();
    }
  });
}

}  // namespace bucketred
