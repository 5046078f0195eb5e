#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <thread>

#include "comm/shm.h"
#include "core/worker.h"
#include "kernels/sum.h"
#include "shard/gather_backend.h"

namespace bucketred {
namespace {

constexpr size_t kChunkBytes = 1 << 20;

// The copy of one unit. Any thread that has time claims the next chunk.
struct Copy {
  struct Chunk {
    shm::Address from;
    std::byte* to;
    size_t bytes;
    bool is_own;
  };

  void work() {
    for (size_t number; (number = claimed++) < chunks.size(); ++done) {
      const Chunk& chunk = chunks[number];
      if (chunk.is_own) {
        std::memcpy(chunk.to, segment->at(chunk.from), chunk.bytes);
      } else if (const int failure = segment->read(chunk.from, chunk.to, chunk.bytes)) {
        error = failure;
      }
    }
  }

  // Nobody claims any more. Returns the error of a chunk, if any, once none is being written.
  int stop() {
    const size_t begun = std::min(claimed.exchange(chunks.size()), chunks.size());
    while (done < begun) std::this_thread::yield();
    done = chunks.size();
    return error;
  }

  const std::shared_ptr<shm::Segment> segment;
  const std::vector<Chunk> chunks;
  std::atomic<size_t> claimed = 0, done = 0;
  std::atomic<int> error = 0;
};

class SharedHandle final : public UnshardHandle {
 public:
  SharedHandle(std::shared_ptr<Copy> copy, at::Tensor whole, c10::Device device)
      : copy_(std::move(copy)), whole_(std::move(whole)), device_(device) {}

  ~SharedHandle() override { copy_->stop(); }

  at::Tensor get() override {
    whole_.nbytes() > kChunkBytes ? kernels::on_all_threads([&] { copy_->work(); }) : copy_->work();
    if (const int error = copy_->stop()) {
      throw std::system_error(error, std::generic_category(), "reading another rank's weights");
    }
    return device_.is_cpu() ? whole_ : whole_.to(device_);
  }

 private:
  const std::shared_ptr<Copy> copy_;
  const at::Tensor whole_;
  const c10::Device device_;
};

class SharedGatherBackend final : public GatherBackend {
 public:
  SharedGatherBackend(Units units, SharedMemory memory)
      : units_(std::move(units)),
        segment_(std::move(memory.segment)),
        has_spare_cores_(memory.has_spare_cores) {
    size_t bytes = 0;
    for (const Unit& unit : units_) {
      starts_.push_back(bytes);
      bytes += (unit.shares.share * unit.width() + 63) / 64 * 64;
    }
    while (shm::Segment::window_bytes(window_) < bytes) ++window_;
    try {
      if (window_ >= shm::Segment::kWindows) {
        throw std::system_error(std::make_error_code(std::errc::not_enough_memory), "its weights");
      }
      segment_->commit(segment_->own_window(window_), bytes);
    } catch (const std::system_error& error) {
      C10_THROW_ERROR(OutOfMemoryError, c10::str("bucketred failed at ", error.what(), "."));
    }
    for (size_t number = 0; number < units_.size(); ++number) place_share(number);
  }

  ~SharedGatherBackend() override {
    if (segment_->is_inherited()) std::ignore = helper_.release();  // Its thread is the parent's.
  }

  const Units& units() const override { return units_; }

  // Without a core for it, a copy ahead of time would only compete with the model.
  Prefetch prefetch() const override { return has_spare_cores_ ? Prefetch::cap : Prefetch::none; }

  std::unique_ptr<UnshardHandle> start(size_t number) override {
    if (segment_->is_inherited()) refuse_fork_or_exit();  // It takes no part in the barriers.
    const Unit& unit = units_[number];
    at::Tensor whole = host_buffers.take(unit);
    std::vector<Copy::Chunk> chunks;
    for (const Run& run : unit.shares.runs) {
      const shm::Address from = address_of(number, run.rank) + run.offset * unit.width();
      auto* to = static_cast<std::byte*>(whole.data_ptr()) + unit.place_of(run) * unit.width();
      const size_t bytes = run.numel * unit.width();
      for (size_t at = 0; at < bytes; at += kChunkBytes) {
        chunks.push_back(
            {from + at, to + at, std::min(kChunkBytes, bytes - at), run.rank == unit.rank});
      }
    }
    std::shared_ptr<Copy> copy(new Copy{segment_, std::move(chunks)});
    if (has_spare_cores_) {
      if (!helper_) helper_ = std::make_unique<Worker>();
      helper_->post([copy] { copy->work(); });
    }
    return std::make_unique<SharedHandle>(std::move(copy), std::move(whole), unit.device);
  }

 private:
  shm::Address address_of(size_t number, int rank) const {
    return shm::Segment::window_of(rank, window_) + starts_[number];
  }

  void place_share(size_t number) {
    Unit& unit = units_[number];
    const auto report = [bytes = unit.shares.share * unit.width()](void* start, int64_t sign) {
      c10::reportMemoryUsageToProfiler(start, sign * bytes, 0, 0, c10::Device(at::kCPU));
    };
    void* start = segment_->at(address_of(number, unit.rank));
    const auto release = [report, kept = segment_](void* memory) { report(memory, -1); };
    unit.share = at::from_blob(start, {unit.shares.share}, release, at::TensorOptions(unit.type));
    report(start, 1);
  }

  Units units_;
  const std::shared_ptr<shm::Segment> segment_;
  const bool has_spare_cores_;
  int window_ = 0;
  std::vector<size_t> starts_;  // Of each unit's share, in any rank's window.
  std::unique_ptr<Worker> helper_;
};

}  // namespace

std::unique_ptr<GatherBackend> make_shared_gather_backend(Units units, SharedMemory memory) {
  return std::make_unique<SharedGatherBackend>(std::move(units), std::move(memory));
}

}  // namespace bucketred
