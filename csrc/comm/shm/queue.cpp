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

bool Queue::is_posted(Sequence number) {
  const std::lock_guard lock(mutex_);
  return number < posted_;
}

bool Queue::is_empty() {
  const std::lock_guard lock(mutex_);
  retire_and_post();
  return launched_.empty();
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

void Queue::wait(Sequence number) {
  peers_.await([this, number] { return step(number); },
               [this, number](int rank) { return posts_[rank].value <= number; });
}

}  // namespace bucketred::shm
