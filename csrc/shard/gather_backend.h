#pragma once

#include <c10/util/FunctionRef.h>

#include <chrono>
#include <mutex>
#include <thread>

#include "core/error.h"
#include "shard/unit.h"

namespace bucketred {

class Communicator;
struct SharedMemory;

[[noreturn]] inline void refuse_fork_or_exit() {
  throw Error(Error::Kind::usage,
              "This process is a fork of a rank, or is exiting, and cannot gather sharded weights. "
              "Give it a copy: copy.deepcopy(model.module) is whole.");
}

// A unit on its way to this rank. Destroying it waits for whatever may still write to its memory.
class UnshardHandle {
 public:
  virtual ~UnshardHandle() = default;

  // Waits, and returns the whole unit, ready on the current stream. Call it once.
  virtual at::Tensor get() = 0;
};

// Host memory for gathered units, used again once no tensor refers to it. Small allocations split
// the holes that units would leave in malloc's heap, which then grows by dozens of units. It is
// used under its GatherBackend's lock.
class HostBufferCache {
 public:
  at::Tensor take(const Unit& unit) {
    constexpr size_t kMost = 16;  // Beyond that, the reader is keeping them.
    const int64_t bytes = unit.bytes();
    const auto is_idle = [](const at::Tensor& block) { return block.storage().use_count() == 1; };
    const auto found = std::ranges::find_if(blocks_, [&](const at::Tensor& block) {
      return is_idle(block) && bytes <= block.numel() && block.numel() <= 2 * bytes;
    });
    at::Tensor block;
    if (found != blocks_.end()) block = *found;
    int idle = 0;
    std::erase_if(blocks_, [&](const at::Tensor& each) {
      return !each.is_same(block) && is_idle(each) && (!block.defined() || ++idle > 1);
    });
    if (!block.defined()) {
      if (blocks_.size() == kMost) blocks_.erase(blocks_.begin());
      block = blocks_.emplace_back(at::empty({bytes}, at::kByte));
    }
    return block.narrow(0, 0, bytes).view(unit.type);
  }

  void clear() { blocks_.clear(); }

 private:
  std::vector<at::Tensor> blocks_;  // Of bytes, in use or not.
};

// How a rank comes by the other ranks' shares of a model. It owns this rank's.
//
// [Note: writing shares]
// A rank may read another's shares at any moment, so nothing says which step they are of. Instead,
// shares are written only inside a collective call, between two barriers of all ranks. Before the
// first barrier, each rank ends the gathers that it has started and drops what it has gathered.
class GatherBackend {
 public:
  virtual ~GatherBackend() = default;

  virtual const Units& units() const = 0;

  // The methods below are called from inside this, by one thread at a time.
  virtual void run_locked(c10::function_ref<void()> action) {
    const std::lock_guard lock(mutex_);
    action();
  }

  // How much is worth gathering before it is needed: nothing, a cap's worth, or one unit more.
  enum class Prefetch { none, cap, beyond_cap };
  virtual Prefetch prefetch() const = 0;

  // The current streams have queued a write to the shares. Returns whether readers will wait for
  // that by themselves. If not, the host must.
  virtual bool order_reads_after_write() { return false; }

  virtual std::unique_ptr<UnshardHandle> start(size_t unit) = 0;

  // The unit is about to be read, whether it is here or not. This follows the calls of `start`.
  virtual void before_read(size_t /*unit*/) {}

  HostBufferCache host_buffers;

  // From before the first barrier of a write until after its second, the thread that is in it.
  std::atomic<std::thread::id> writer;

 private:
  std::mutex mutex_;
};

// Keeps the shares in a segment of their own, from which any rank copies them when it likes. Its
// pages stay until the last rank has let go, so a reader needs nothing of the others, not even that
// they are alive.
std::unique_ptr<GatherBackend> make_shared_gather_backend(Units units, SharedMemory memory);

// Asks a server thread on each other rank for its share. A device's shares go through the host.
std::unique_ptr<GatherBackend> make_served_gather_backend(
    Units units, std::shared_ptr<Communicator> communicator);

// For the end of the process. Tells all servers that this rank will ask no more, and waits until
// the others have too, or have been silent for `timeout`: they may be waiting for this one to die.
void finish_serving(std::chrono::milliseconds timeout);

}  // namespace bucketred
