#include "comm/shm/heap.h"

#include <algorithm>
#include <string>
#include <system_error>

namespace bucketred::shm {

Block::~Block() { heap->free(address, bytes); }

Heap::Heap(std::shared_ptr<Segment> segment) : segment_(std::move(segment)) {
  for (int window = 0; window < Segment::kWindows; ++window) {
    free_.add(segment_->own_window(window), Segment::window_bytes(window));
  }
}

std::shared_ptr<Block> Heap::allocate(size_t bytes) {
  const size_t page = Segment::page_bytes();
  bytes = std::max(page, (bytes + page - 1) / page * page);
  const std::lock_guard lock(mutex_);
  const std::optional<Address> address = free_.first_fit(bytes);
  if (!address) {
    throw std::system_error(std::make_error_code(std::errc::not_enough_memory),
                            "allocating " + std::to_string(bytes) + " bytes of shared memory");
  }
  if (just_freed_.remove(*address, bytes) + long_freed_.remove(*address, bytes) < bytes) {
    try {
      segment_->commit(*address, bytes);
    } catch (const std::system_error&) {
      segment_->discard(*address, bytes);
      throw;
    }
  }
  free_.remove(*address, bytes);
  return std::shared_ptr<Block>(
      new Block{shared_from_this(), *address, bytes, segment_->at(*address)});
}

void Heap::free(Address address, size_t bytes) {
  if (segment_->is_inherited()) return;
  const std::lock_guard lock(mutex_);
  free_.add(address, bytes);
  if (just_freed_.count() + long_freed_.count() + bytes > most_kept_) {
    segment_->discard(address, bytes);
  } else {
    just_freed_.add(address, bytes);
  }
}

void Heap::discard(Ranges& pages) {
  for (const auto& [address, bytes] : pages.runs()) segment_->discard(address, bytes);
  pages = {};
}

void Heap::sweep() {
  const std::lock_guard lock(mutex_);
  discard(long_freed_);
  std::swap(long_freed_, just_freed_);
}

void Heap::close() {
  const std::lock_guard lock(mutex_);
  most_kept_ = 0;
  discard(long_freed_);
  discard(just_freed_);
}

}  // namespace bucketred::shm
