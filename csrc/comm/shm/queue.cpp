#include "comm/shm/queue.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "kernels/sum.h"

namespace bucketred::shm {
namespace {

using Progress = Peers::Progress;
using Kind = Call::Kind;
using Targets = c10::SmallVector<void*, 16>;

Targets outputs_at(Segment& segment, std::span<const Call> calls, uint64_t offset) {
  Targets targets;
  for (const Call& call : calls) targets.push_back(segment.at(call.output + offset));
  return targets;
}

void sum(Segment& segment, std::span<const Call> calls, uint64_t chunk, uint64_t offset,
         uint64_t bytes, const Targets& targets) {
  c10::SmallVector<kernels::Addend, 16> addends;
  for (const Call& call : calls) {
    if (!call.zero_chunks[chunk]) addends.push_back({segment.at(call.input + offset), call.scale});
  }
  if (!addends.empty()) kernels::sum(calls.front().type, addends, targets, bytes);
}

void copy(const void* source, uint64_t bytes, const Targets& targets) {
  for (void* target : targets) {
    if (target != source) std::memcpy(target, source, bytes);
  }
}

// A difference would be a fault of ours, which must not become a write out of bounds.
void check_in_step(bool are_alike) {
  if (are_alike) return;
  throw Error(Error::Kind::peer_lost,
              "The ranks are out of step: they have launched different collectives. Check that all "
              "run the same version of bucketred.");
}

// Carries out one chunk of a collective for all ranks, given the call of each: it reads their
// inputs and writes their outputs. A sum takes the ranks in order, so its bits do not depend on who
// works it out, or when.
void run_chunk(Segment& segment, std::span<const Call> calls, uint64_t chunk) {
  const Call& first = calls.front();
  const auto shape = [](const Call& c) { return std::tuple(c.kind, c.type, c.source, c.bytes); };
  for (const Call& call : calls) check_in_step(shape(call) == shape(first));
  uint64_t offset = chunk * first.chunk_bytes();
  const uint64_t end = std::min(first.bytes, offset + first.chunk_bytes());
  if (first.kind == Kind::all_reduce) {
    return sum(segment, calls, chunk, offset, end - offset, outputs_at(segment, calls, offset));
  }
  if (first.kind == Kind::broadcast) {
    return copy(segment.at(calls[first.source].input + offset), end - offset,
                outputs_at(segment, calls, offset));
  }
  if (first.kind == Kind::all_to_all) {
    const auto table_of = [&](size_t rank) {
      return reinterpret_cast<const Call::Part*>(segment.at(calls[rank].input));
    };
    for (uint64_t pair = offset / Call::kChunkUnit; pair < end / Call::kChunkUnit; ++pair) {
      const size_t sender = pair % calls.size(), receiver = pair / calls.size();
      const Call::Part from = table_of(sender)[receiver];
      const Call::Part to = table_of(receiver)[calls.size() + sender];
      check_in_step(from.bytes == to.bytes);
      if (to.bytes > 0) copy(segment.at(from.address), to.bytes, {segment.at(to.address)});
    }
    return;
  }

  // The larger tensor has a share for each rank, and a chunk may span several.
  const uint64_t share = first.bytes / calls.size();
  while (offset < end) {
    const Call& owner = calls[offset / share];
    const uint64_t within = offset % share, bytes = std::min(end - offset, share - within);
    if (first.kind == Kind::reduce_scatter) {
      sum(segment, calls, chunk, offset, bytes, {segment.at(owner.output + within)});
    } else {
      copy(segment.at(owner.input + within), bytes, outputs_at(segment, calls, offset));
    }
    offset += bytes;
  }
}

}  // namespace

Queue::Queue(Segment& segment, Peers& peers)
    : segment_(segment), peers_(peers), size_(segment.size()) {
  const size_t bytes = kSlots * sizeof(Slot) + size_ * sizeof(Counter) +
                       kSlots * size_ * (sizeof(Counter) + sizeof(Call));
  slots_ = reinterpret_cast<Slot*>(segment.control(Segment::Control::queue, bytes));
  posts_ = reinterpret_cast<Counter*>(slots_ + kSlots);
  cursors_ = posts_ + size_;
  calls_ = reinterpret_cast<Call*>(cursors_ + kSlots * size_);
}

Queue::Sequence Queue::launch(const Call& call, Memory memory) {
  const std::lock_guard lock(mutex_);
  const Sequence number = completed_ + launched_.size();
  const uint64_t chunks = call.chunks();
  launched_.push_back({call, std::move(memory), chunks, chunks_[number % kSlots] += chunks});
  retire_and_post();
  return number;
}

void Queue::retire_and_post() {
  while (completed_ < posted_ && slot_of(completed_).done >= launched_.front().all_done) {
    launched_.pop_front();
    ++completed_;
  }
  for (; posted_ < completed_ + std::min(launched_.size(), kSlots); ++posted_) {
    const Launched& launched = launched_[posted_ - completed_];
    const size_t rank = segment_.rank();
    calls_of(posted_)[rank] = launched.call;
    cursor_of(posted_, rank)
        .value.store(posted_ * Call::kMaxChunks + launched.chunks * rank / size_,
                     std::memory_order_relaxed);
    posts_[rank].value.store(posted_ + 1, std::memory_order_relaxed);
    if (++slot_of(posted_).posted == posts_up_to(posted_)) peers_.wake_all();
  }
}

Progress Queue::step(Sequence awaited) {
  std::unique_lock lock(mutex_);
  const Sequence completed_before = completed_;
  retire_and_post();
  if (awaited < completed_) return Progress::done;

  for (claimed_ = std::max(claimed_, completed_); claimed_ < posted_; ++claimed_) {
    const Sequence number = claimed_;
    Slot& slot = slot_of(number);
    if (slot.posted < posts_up_to(number)) break;
    const Launched& launched = launched_[number - completed_];
    if (const std::optional<uint64_t> chunk = claim(number, launched.chunks)) {
      // The collective cannot complete without this chunk, so its calls stay as they are.
      const uint64_t all_done = launched.all_done;
      lock.unlock();
      run_chunk(segment_, calls_of(number), *chunk);
      if (++slot.done == all_done) peers_.wake_all();
      return Progress::some;
    }
  }
  return completed_ > completed_before ? Progress::some : Progress::none;
}

std::optional<uint64_t> Queue::claim(Sequence number, uint64_t chunks) {
  const uint64_t base = number * Call::kMaxChunks;
  for (size_t distance = 0; distance < size_; ++distance) {
    const size_t rank = (segment_.rank() + distance) % size_;
    const uint64_t end = base + chunks * (rank + 1) / size_;
    if (end == base + chunks * rank / size_) continue;
    std::atomic<uint64_t>& cursor = cursor_of(number, rank).value;
    for (uint64_t next = cursor; next < end;) {
      if (cursor.compare_exchange_weak(next, next + 1)) return next - base;
    }
  }
  return std::nullopt;
}

}  // namespace bucketred::shm
