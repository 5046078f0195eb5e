#include "comm/shm.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "comm/shm/or_exchange.h"
#include "comm/shm/queue.h"
#include "comm/sliced_bucket.h"
#include "core/error.h"
#include "core/worker.h"
#include "kernels/sum.h"

namespace bucketred {
namespace {

using shm::Call;
using BlockPtr = std::shared_ptr<shm::Block>;

// Waking other threads for a collective is worth it from this size on.
constexpr uint64_t kLargeBytes = 1 << 20;

// A round takes one exchange or a few. See Heap::sweep.
constexpr uint64_t kExchangesPerSweep = 16;

void report_to_profiler(const shm::Block& block, int64_t sign) {
  c10::reportMemoryUsageToProfiler(block.start, sign * static_cast<int64_t>(block.bytes), 0, 0,
                                   c10::Device(at::kCPU));
}

void free_block(void* context) {
  const std::unique_ptr<BlockPtr> block(static_cast<BlockPtr*>(context));
  report_to_profiler(**block, -1);
}

at::Tensor tensor_on(BlockPtr block, int64_t numel, at::ScalarType type) {
  report_to_profiler(*block, 1);
  void* start = block->start;
  return at::for_blob(start, {numel})
      .context(new BlockPtr(std::move(block)), free_block)
      .options(at::TensorOptions(at::kCPU).dtype(type))
      .resizeable_storage()
      .allocator(c10::GetCPUAllocator())
      .make_tensor();
}

// Marks the chunks that lie within `zeros`, and writes zeros to the rest of it.
void leave_out(Call& call, const at::Tensor& tensor, const Extent& zeros) {
  const uint64_t start = zeros.offset * tensor.element_size(), chunk = call.chunk_bytes();
  const uint64_t end = start + zeros.numel * tensor.element_size();
  auto* bytes = static_cast<std::byte*>(tensor.data_ptr());
  for (uint64_t at = start, next; at < end; at = next) {
    const uint64_t chunk_end = std::min(call.bytes, (at / chunk + 1) * chunk);
    next = std::min(end, chunk_end);
    if (at % chunk == 0 && next == chunk_end) {
      call.zero_chunks.set(at / chunk);
    } else {
      std::memset(bytes + at, 0, next - at);
    }
  }
}

struct ShmMemory final : RetiredMemory {
  explicit ShmMemory(std::shared_ptr<shm::Segment> segment) : segment(std::move(segment)) {}

  ~ShmMemory() override {
    if (segment->is_inherited()) return;
    heap->close();
    segment->leave();
  }

  bool can_be_written() const override {
    for (int rank = 0; rank < segment->size(); ++rank) {
      if (rank != segment->rank() && segment->is_present(rank)) return true;
    }
    return false;
  }

  const std::shared_ptr<shm::Segment> segment;
  const std::shared_ptr<shm::Heap> heap = std::make_shared<shm::Heap>(segment);
};

class ShmTransport final : public Transport, private ControlChannel {
 public:
  ShmTransport(SharedMemory memory, std::shared_ptr<Transport> devices)
      : devices_(std::move(devices)),
        segment_(std::move(memory.segment)),
        has_spare_cores_(memory.has_spare_cores),
        rank_status_(memory.abort_signal->rank_status()),
        peers_(*segment_, memory.timeout, std::move(memory.abort_signal)) {}

  ~ShmTransport() override {
    if (segment_->is_inherited()) {
      std::ignore = helper_.release();  // Its thread is the parent's.
      return;
    }
    peers_.leave(/*is_midway=*/!queue_->is_empty());
    helper_.reset();
    segment_->end_presence();
  }

  ControlChannel& channel() override { return *this; }
  void abort() override { devices_->abort(); }
  std::shared_ptr<RetiredMemory> retire() override { return memory_; }

  at::Tensor allocate(int64_t numel, at::ScalarType type, c10::Device device) override {
    if (!device.is_cpu() || segment_->is_inherited()) {
      return devices_->allocate(numel, type, device);
    }
    try {
      return tensor_on(memory_->heap->allocate(numel * c10::elementSize(type)), numel, type);
    } catch (const std::system_error& error) {
      C10_THROW_ERROR(OutOfMemoryError, c10::str("bucketred failed at ", error.what(), "."));
    }
  }

  bool can_use(const at::Tensor& tensor) const override {
    return tensor.is_cpu() ? block_of(tensor) != nullptr : devices_->can_use(tensor);
  }

  bool is_ordered(c10::Device device) override {
    return !device.is_cpu() && devices_->is_ordered(device);
  }

  bool has_fused_sum(c10::Device device) const override { return device.is_cpu(); }

  Work all_reduce(const at::Tensor& tensor, const SumOptions& options) override {
    if (!tensor.is_cpu()) return devices_->all_reduce(tensor, options);
    const at::Tensor& input = options.input.defined() ? options.input : tensor;
    Call call = call_of(Call::Kind::all_reduce, input, tensor);
    if (size() == 1 && options.scale == 1 && options.zeros.empty() && !options.input.defined()) {
      return {};
    }
    rank_status_->note_bucket();
    call.scale = options.scale;
    for (const Extent& zeros : options.zeros) leave_out(call, input, zeros);
    return launch(call, input, tensor);
  }

  Work reduce_scatter(const at::Tensor& all, const at::Tensor& mine) override {
    if (!all.is_cpu()) return devices_->reduce_scatter(all, mine);
    rank_status_->note_bucket();
    return launch(call_of(Call::Kind::reduce_scatter, all, mine), all, mine);
  }

  Work all_gather(const at::Tensor& mine, const at::Tensor& all) override {
    if (!all.is_cpu()) return devices_->all_gather(mine, all);
    return launch(call_of(Call::Kind::all_gather, mine, all), mine, all);
  }

  Work broadcast(const at::Tensor& tensor, int source) override {
    if (!tensor.is_cpu()) return devices_->broadcast(tensor, source);
    Call call = call_of(Call::Kind::broadcast, tensor, tensor);
    call.source = source;
    return launch(call, tensor, tensor);
  }

  Work all_to_all(const at::Tensor& input, at::IntArrayRef input_sizes, const at::Tensor& output,
                  at::IntArrayRef output_sizes) override {
    if (!input.is_cpu()) return devices_->all_to_all(input, input_sizes, output, output_sizes);
    const BlockPtr table =
        *block_of(allocate(2 * size() * sizeof(Call::Part), at::kByte, at::kCPU));
    auto* next = reinterpret_cast<Call::Part*>(table->start);
    for (const auto& parts :
         {split_by_rank(input, input_sizes), split_by_rank(output, output_sizes)}) {
      for (const at::Tensor& part : parts) *next++ = {address_of(part), part.nbytes()};
    }
    rank_status_->note_bucket();
    const uint64_t bytes = Call::kChunkUnit * size() * size();
    return launch({Call::Kind::all_to_all, {}, 0, bytes, table->address, 0}, input, output, table);
  }

  // Each rank reads the others' buffers, and writes straight to its slices.
  Work reduce_scatter_slices(ReduceScatterBucket& bucket) override {
    if (!bucket.device.is_cpu()) return Transport::reduce_scatter_slices(bucket);
    bucket.pack(*this, [self = rank()](const Run& run) { return run.rank == self; });
    return Work([this, &bucket] {
      for (const at::Tensor& theirs : map_peers(bucket.buffer)) {
        bucket.addends.push_back(
            theirs.narrow(0, rank() * bucket.layout.share, bucket.layout.share));
      }
    });
  }

  // Each rank packs only its own share, and unpacks from the others' buffers.
  Work all_gather_slices(SlicedBucket bucket) override {
    if (!bucket.buffer.is_cpu()) return Transport::all_gather_slices(std::move(bucket));
    bucket.packer(bucket.buffer, [&](const Run& run) { return run.rank == rank(); }).pack();
    return Work([this, bucket = std::move(bucket)] {
      const std::vector<at::Tensor> shares = map_peers(bucket.buffer);
      for (int other = 0; other < size(); ++other) {
        if (other == rank()) continue;
        bucket.packer(shares[other], [=](const Run& run) { return run.rank == other; }).unpack();
      }
    });
  }

  // The others may read a buffer until this rank has waited for the next, so it needs a third.
  Staging all_gather_staging(c10::Device device) override {
    return device.is_cpu() ? Staging{1, 3} : Transport::all_gather_staging(device);
  }

 private:
  int rank() const override { return segment_->rank(); }
  int size() const override { return segment_->size(); }

  void raw_or(std::span<uint64_t> words) override {
    or_exchange_.raw_or(words, [this] { return queue_->work(); });
    mapped_by_peers_.reset();
    if (++exchanges_ % kExchangesPerSweep == 0) memory_->heap->sweep();
  }

  // Waits for all ranks, and returns the tensor that each has passed. This is a use of the channel,
  // and they may be read until this rank's next.
  std::vector<at::Tensor> map_peers(const at::Tensor& tensor) {
    rank_status_->note_bucket();
    std::vector<uint64_t> addresses(size());
    addresses[rank()] = address_of(tensor);
    ControlChannel::all_reduce_or({"a bucket in shared memory"}, addresses);
    mapped_by_peers_ = *block_of(tensor);
    std::vector<at::Tensor> views;
    for (const shm::Address address : addresses) {
      views.push_back(at::from_blob(segment_->at(address), tensor.sizes(), tensor.options()));
    }
    return views;
  }

  const BlockPtr* block_of(const at::Tensor& tensor) const {
    const auto* block = tensor.storage().data_ptr().cast_context<BlockPtr>(free_block);
    return block && (*block)->heap == memory_->heap ? block : nullptr;
  }

  shm::Address address_of(const at::Tensor& tensor) const {
    const BlockPtr* block = block_of(tensor);
    TORCH_CHECK(block && tensor.is_contiguous(), "A collective needs memory from its transport.");
    return (*block)->address + tensor.storage_offset() * tensor.element_size();
  }

  Call call_of(Call::Kind kind, const at::Tensor& input, const at::Tensor& output) const {
    const bool adds = kind == Call::Kind::all_reduce || kind == Call::Kind::reduce_scatter;
    const std::optional<kernels::Type> type = adds ? kernels::type_of(input) : kernels::Type{};
    TORCH_CHECK(type, "There is no sum of ", input.scalar_type(), " in shared memory.");
    const uint64_t bytes = std::max(input.nbytes(), output.nbytes());
    return {kind, *type, 0, bytes, address_of(input), address_of(output)};
  }

  Work launch(const Call& call, const at::Tensor& input, const at::Tensor& output,
              BlockPtr table = nullptr) {
    if (call.bytes == 0) return {};
    const shm::Queue::Sequence number =
        queue_->launch(call, {*block_of(input), *block_of(output), std::move(table)});
    const bool is_large = std::max(input.nbytes(), output.nbytes()) >= kLargeBytes;
    // The other ranks may wait for a call that is not posted yet, whatever this one does next.
    if ((is_large && has_spare_cores_) || !queue_->is_posted(number)) {
      if (!helper_) helper_ = std::make_unique<Worker>();
      helper_->post([this, number] {
        try {
          queue_->wait(number);
        } catch (const std::exception&) {
          peers_.leave(/*is_midway=*/true);  // Whoever waits for the work finds it so.
        }
      });
    }
    return Work([weak = std::weak_ptr(queue_), number, is_large] {
      const std::shared_ptr<shm::Queue> queue = weak.lock();
      if (!queue) throw Error(Error::Kind::peer_lost, "This rank has left its group.");
      is_large ? kernels::on_all_threads([&] { queue->wait(number); }) : queue->wait(number);
    });
  }

  const std::shared_ptr<Transport> devices_;
  const std::shared_ptr<shm::Segment> segment_;
  const bool has_spare_cores_;
  const std::shared_ptr<ShmMemory> memory_ = std::make_shared<ShmMemory>(segment_);
  const std::shared_ptr<monitor::RankStatus> rank_status_;
  shm::Peers peers_;
  shm::OrExchange or_exchange_{*segment_, peers_};
  const std::shared_ptr<shm::Queue> queue_ = std::make_shared<shm::Queue>(*segment_, peers_);
  BlockPtr mapped_by_peers_;  // They may read it until they come to the next exchange.
  uint64_t exchanges_ = 0;
  std::unique_ptr<Worker> helper_;
};

}  // namespace

std::unique_ptr<Transport> make_shm_transport(SharedMemory memory,
                                              std::shared_ptr<Transport> devices) {
  return std::make_unique<ShmTransport>(std::move(memory), std::move(devices));
}

}  // namespace bucketred
