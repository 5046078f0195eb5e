#pragma once

#include <unistd.h>

#include <algorithm>
#include <system_error>

#include "comm/shm/segment.h"
#include "core/ranges.h"

namespace bucketred::shm {

class Heap;

// Committed pages of a heap, which go back to it with the last reference.
struct Block {
  ~Block();

  const std::shared_ptr<Heap> heap;
  const Address address;
  const size_t bytes;
  std::byte* const start;
};

// This rank's part of the segment. Each rank allocates for itself, and tells the others an address
// with each collective. Any thread may use it.
//
// Committing a page costs several times as much as summing it, so freed pages are kept for a
// while: the next plan, or the next step's settling, finds them ready.
class Heap : public std::enable_shared_from_this<Heap> {
 public:
  explicit Heap(std::shared_ptr<Segment> segment) : segment_(std::move(segment)) {
    for (int window = 0; window < Segment::kWindows; ++window) {
      free_.add(segment_->own_window(window), Segment::window_bytes(window));
    }
  }

  std::shared_ptr<Block> allocate(size_t bytes) {
    static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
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

  // Gives the system the pages that have been free since before the last call.
  void sweep() {
    const std::lock_guard lock(mutex_);
    discard(long_freed_);
    std::swap(long_freed_, just_freed_);
  }

  // Gives it all free pages, from now on. Blocks stay valid.
  void close() {
    const std::lock_guard lock(mutex_);
    most_kept_ = 0;
    discard(long_freed_);
    discard(just_freed_);
  }

 private:
  friend struct Block;

  void free(Address address, size_t bytes) {
    if (segment_->is_inherited()) return;
    const std::lock_guard lock(mutex_);
    free_.add(address, bytes);
    if (just_freed_.count() + long_freed_.count() + bytes > most_kept_) {
      segment_->discard(address, bytes);
    } else {
      just_freed_.add(address, bytes);
    }
  }

  void discard(Ranges& pages) {
    for (const auto& [address, bytes] : pages.runs()) segment_->discard(address, bytes);
    pages = {};
  }

  const std::shared_ptr<Segment> segment_;
  std::mutex mutex_;
  Ranges free_;
  Ranges just_freed_, long_freed_;  // The parts of `free_` that are committed.
  size_t most_kept_ = size_t{256} << 20;
};

inline Block::~Block() { heap->free(address, bytes); }

}  // namespace bucketred::shm
