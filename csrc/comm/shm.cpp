#include "comm/shm.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "comm/shm/board.h"
#include "comm/shm/queue.h"
#include "core/error.h"
#include "core/worker.h"
#include "kernels/pack.h"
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
  at::DataPtr data(start, new BlockPtr(std::move(block)), free_block, at::kCPU);
  at::Tensor tensor = at::detail::empty_cpu({0}, type);
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(
      c10::Storage(c10::Storage::use_byte_size_t(), numel * c10::elementSize(type), std::move(data),
                   c10::GetCPUAllocator(), /*resizable=*/true));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({numel});
  return tensor;
}

// Marks the chunks that lie within a blank, and writes zeros to the rest of it.
void leave_out(Call& call, const at::Tensor& tensor, const Extent& blank) {
  const uint64_t start = blank.offset * tensor.element_size(), chunk = call.chunk_bytes();
  const uint64_t end = start + blank.numel * tensor.element_size();
  auto* bytes = static_cast<std::byte*>(tensor.data_ptr());
  for (uint64_t at = start, next; at < end; at = next) {
    const uint64_t chunk_end = std::min(call.bytes, (at / chunk + 1) * chunk);
    next = std::min(end, chunk_end);
    if (at % chunk == 0 && next == chunk_end) {
      call.blanks.set(at / chunk);
    } else {
      std::memset(bytes + at, 0, next - at);
    }
  }
}

class ShmFlight final : public Work {
 public:
  ShmFlight(std::weak_ptr<shm::Queue> queue, shm::Queue::PendingGather ticket, bool is_large)
      : queue_(std::move(queue)), ticket_(ticket), is_large_(is_large) {}

  void wait() override {
    const std::shared_ptr<shm::Queue> queue = queue_.lock();
    if (!queue) throw Error(Error::Kind::peer_lost, "This rank has left its group.");
    is_large_ ? kernels::on_all_threads([&] { queue->wait(ticket_); }) : queue->wait(ticket_);
  }

 private:
  const std::weak_ptr<shm::Queue> queue_;
  const shm::Queue::PendingGather ticket_;
  const bool is_large_;
};

class ShmRemains final : public Remains {
 public:
  ShmRemains(std::shared_ptr<shm::Segment> segment, std::shared_ptr<shm::Heap> heap)
      : segment_(std::move(segment)), heap_(std::move(heap)) {}

  ~ShmRemains() override {
    if (segment_->is_inherited()) return;
    heap_->close();
    segment_->leave();
  }

  bool can_be_written() const override {
    for (int rank = 0; rank < segment_->size(); ++rank) {
      if (rank != segment_->rank() && segment_->is_present(rank)) return true;
    }
    return false;
  }

 private:
  const std::shared_ptr<shm::Segment> segment_;
  const std::shared_ptr<shm::Heap> heap_;
};

class ShmTransport final : public Transport, private ControlChannel {
 public:
  ShmTransport(SharedMemory memory, std::shared_ptr<Transport> devices)
      : devices_(std::move(devices)),
        segment_(std::move(memory.segment)),
        has_spare_cores_(memory.has_spare_cores),
        heap_(std::make_shared<shm::Heap>(segment_)),
        remains_(std::make_shared<ShmRemains>(segment_, heap_)),
        rank_status_(memory.abort_signal->rank_status()),
        peers_(*segment_, memory.timeout, std::move(memory.abort_signal)),
        board_(*segment_, peers_),
        queue_(std::make_shared<shm::Queue>(*segment_, peers_)) {}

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
  void hang_up() override { devices_->hang_up(); }
  std::shared_ptr<Remains> remains() override { return remains_; }

  at::Tensor allocate(int64_t numel, at::ScalarType type, c10::Device device) override {
    if (!device.is_cpu() || segment_->is_inherited()) {
      return devices_->allocate(numel, type, device);
    }
    try {
      return tensor_on(heap_->allocate(numel * c10::elementSize(type)), numel, type);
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

  bool takes_terms(c10::Device device) const override { return device.is_cpu(); }

  std::unique_ptr<Work> sum(const at::Tensor& tensor, const Term& term) override {
    if (!tensor.is_cpu()) return devices_->sum(tensor, term);
    const at::Tensor& source = term.source.defined() ? term.source : tensor;
    Call call = call_of(Call::Kind::sum, source, tensor);
    if (size() == 1 && term.scale == 1 && term.blanks.empty() && !term.source.defined()) {
      return std::make_unique<CompletedWork>();
    }
    rank_status_->note_bucket();
    call.scale = term.scale;
    for (const Extent& blank : term.blanks) leave_out(call, source, blank);
    return launch(call, source, tensor);
  }

  std::unique_ptr<Work> scatter(const at::Tensor& all, const at::Tensor& mine) override {
    if (!all.is_cpu()) return devices_->scatter(all, mine);
    rank_status_->note_bucket();
    return launch(call_of(Call::Kind::scatter, all, mine), all, mine);
  }

  std::unique_ptr<Work> gather(const at::Tensor& mine, const at::Tensor& all) override {
    if (!all.is_cpu()) return devices_->gather(mine, all);
    return launch(call_of(Call::Kind::gather, mine, all), mine, all);
  }

  std::unique_ptr<Work> broadcast(const at::Tensor& tensor, int source) override {
    if (!tensor.is_cpu()) return devices_->broadcast(tensor, source);
    Call call = call_of(Call::Kind::broadcast, tensor, tensor);
    call.source = source;
    return launch(call, tensor, tensor);
  }

  Reach reach(c10::Device device) override {
    return device.is_cpu() ? Reach::views : Reach::collectives;
  }

  std::vector<at::Tensor> show(const at::Tensor& tensor) override {
    rank_status_->note_bucket();
    std::vector<uint64_t> addresses(size());
    addresses[rank()] = address_of(tensor);
    ControlChannel::all_reduce_or({"a bucket in shared memory"}, addresses);
    shown_ = *block_of(tensor);
    std::vector<at::Tensor> views;
    for (const shm::Address address : addresses) {
      views.push_back(at::from_blob(segment_->at(address), tensor.sizes(), tensor.options()));
    }
    return views;
  }

 private:
  int rank() const override { return segment_->rank(); }
  int size() const override { return segment_->size(); }

  void raw_or(std::span<uint64_t> words) override {
    board_.raw_or(words, [this] { return queue_->work(); });
    shown_.reset();
    if (++exchanges_ % kExchangesPerSweep == 0) heap_->sweep();
  }

  const BlockPtr* block_of(const at::Tensor& tensor) const {
    const auto* block = tensor.storage().data_ptr().cast_context<BlockPtr>(free_block);
    return block && (*block)->heap == heap_ ? block : nullptr;
  }

  shm::Address address_of(const at::Tensor& tensor) const {
    const BlockPtr* block = block_of(tensor);
    TORCH_CHECK(block && tensor.is_contiguous(), "A collective needs memory from its transport.");
    return (*block)->address + tensor.storage_offset() * tensor.element_size();
  }

  Call call_of(Call::Kind kind, const at::Tensor& input, const at::Tensor& output) const {
    const bool adds = kind == Call::Kind::sum || kind == Call::Kind::scatter;
    const std::optional<kernels::Type> type = adds ? kernels::type_of(input) : kernels::Type{};
    TORCH_CHECK(type, "There is no sum of ", input.scalar_type(), " in shared memory.");
    const uint64_t bytes = std::max(input.nbytes(), output.nbytes());
    return {kind, *type, 0, bytes, address_of(input), address_of(output)};
  }

  std::unique_ptr<Work> launch(const Call& call, const at::Tensor& input,
                               const at::Tensor& output) {
    if (call.bytes == 0) return std::make_unique<CompletedWork>();
    const shm::Queue::PendingGather ticket =
        queue_->launch(call, {*block_of(input), *block_of(output)});
    const bool is_large = call.bytes >= kLargeBytes;
    // The other ranks may wait for a call that is not posted yet, whatever this one does next.
    if ((is_large && has_spare_cores_) || !queue_->is_posted(ticket)) help_with(ticket);
    return std::make_unique<ShmFlight>(queue_, ticket, is_large);
  }

  void help_with(shm::Queue::PendingGather ticket) {
    if (!helper_) helper_ = std::make_unique<Worker>();
    helper_->post([this, ticket] {
      try {
        queue_->wait(ticket);
      } catch (const std::exception&) {
        peers_.leave(/*is_midway=*/true);  // Whoever waits for the flight finds it so.
      }
    });
  }

  const std::shared_ptr<Transport> devices_;
  const std::shared_ptr<shm::Segment> segment_;
  const bool has_spare_cores_;
  const std::shared_ptr<shm::Heap> heap_;
  const std::shared_ptr<Remains> remains_;
  const std::shared_ptr<monitor::RankStatus> rank_status_;
  shm::Peers peers_;
  shm::Board board_;
  const std::shared_ptr<shm::Queue> queue_;
  BlockPtr shown_;  // The others may read it until they come to the next exchange.
  uint64_t exchanges_ = 0;
  std::unique_ptr<Worker> helper_;
};

}  // namespace

std::unique_ptr<Transport> make_shm_transport(SharedMemory memory,
                                              std::shared_ptr<Transport> devices) {
  return std::make_unique<ShmTransport>(std::move(memory), std::move(devices));
}

}  // namespace bucketred
