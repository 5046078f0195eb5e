#include "comm/shm/queue.h"

#include <algorithm>

namespace bucketred::shm {

using Progress = Peers::Progress;

Queue::Queue(Segment& segment, Peers& peers)
    : segment_(segment), peers_(peers), size_(segment.size()) {
  const size_t bytes = kSlots * sizeof(Slot) + size_ * sizeof(Counter) +
                       kSlots * size_ * (sizeof(Counter) + sizeof(Call));
  slots_ = reinterpret_cast<Slot*>(segment.control(Segment::Control::queue, bytes));
  posts_ = reinterpret_cast<Counter*>(slots_ + kSlots);
  lanes_ = posts_ + size_;
  calls_ = reinterpret_cast<Call*>(lanes_ + kSlots * size_);
}

Queue::PendingGather Queue::launch(const Call& call, Memory memory) {
  const std::lock_guard lock(mutex_);
  const PendingGather ticket = landed_ + launched_.size();
  const uint64_t chunks = call.chunks();
  launched_.push_back({call, std::move(memory), chunks, chunks_[ticket % kSlots] += chunks});
  land_and_post();
  return ticket;
}

bool Queue::is_posted(PendingGather ticket) {
  const std::lock_guard lock(mutex_);
  return ticket < posted_;
}

bool Queue::is_empty() {
  const std::lock_guard lock(mutex_);
  land_and_post();
  return launched_.empty();
}

void Queue::land_and_post() {
  while (landed_ < posted_ && slot_of(landed_).done >= launched_.front().all_done) {
    launched_.pop_front();
    ++landed_;
  }
  for (; posted_ < landed_ + std::min(launched_.size(), kSlots); ++posted_) {
    const Launched& launched = launched_[posted_ - landed_];
    const size_t rank = segment_.rank();
    calls_of(posted_)[rank] = launched.call;
    lane_of(posted_, rank)
        .value.store(posted_ * Call::kMaxChunks + launched.chunks * rank / size_,
                     std::memory_order_relaxed);
    posts_[rank].value.store(posted_ + 1, std::memory_order_relaxed);
    if (++slot_of(posted_).posted == posts_up_to(posted_)) peers_.ring();
  }
}

Progress Queue::step(PendingGather awaited) {
  std::unique_lock lock(mutex_);
  const PendingGather landed_before = landed_;
  land_and_post();
  if (awaited < landed_) return Progress::done;

  for (claimed_ = std::max(claimed_, landed_); claimed_ < posted_; ++claimed_) {
    const PendingGather ticket = claimed_;
    Slot& slot = slot_of(ticket);
    if (slot.posted < posts_up_to(ticket)) break;
    const Launched& launched = launched_[ticket - landed_];
    if (const std::optional<uint64_t> chunk = claim(ticket, launched.chunks)) {
      // The collective cannot land without this chunk, so its calls stay as they are.
      const uint64_t all_done = launched.all_done;
      lock.unlock();
      run_chunk(segment_, calls_of(ticket), *chunk);
      if (++slot.done == all_done) peers_.ring();
      return Progress::some;
    }
  }
  return landed_ > landed_before ? Progress::some : Progress::none;
}

std::optional<uint64_t> Queue::claim(PendingGather ticket, uint64_t chunks) {
  const uint64_t base = ticket * Call::kMaxChunks;
  for (size_t turn = 0; turn < size_; ++turn) {
    const size_t rank = (segment_.rank() + turn) % size_;
    const uint64_t end = base + chunks * (rank + 1) / size_;
    if (end == base + chunks * rank / size_) continue;
    std::atomic<uint64_t>& lane = lane_of(ticket, rank).value;
    for (uint64_t next = lane; next < end;) {
      if (lane.compare_exchange_weak(next, next + 1)) return next - base;
    }
  }
  return std::nullopt;
}

void Queue::wait(PendingGather ticket) {
  peers_.await([this, ticket] { return step(ticket); },
               [this, ticket](int rank) { return posts_[rank].value <= ticket; });
}

}  // namespace bucketred::shm
