#pragma once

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
  explicit Heap(std::shared_ptr<Segment> segment);

  std::shared_ptr<Block> allocate(size_t bytes);

  // Gives the system the pages that have been free since before the last call.
  void sweep();

  // Gives it all free pages, from now on. Blocks stay valid.
  void close();

 private:
  friend struct Block;

  void free(Address address, size_t bytes);
  void discard(Ranges& pages);

  const std::shared_ptr<Segment> segment_;
  std::mutex mutex_;
  Ranges free_;
  Ranges just_freed_, long_freed_;  // The parts of `free_` that are committed.
  size_t most_kept_ = size_t{256} << 20;
};

}  // namespace bucketred::shm
