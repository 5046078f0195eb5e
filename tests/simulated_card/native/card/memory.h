// The caching allocator and pinned memory, as blocks that remember who has touched them.
//
// A card's addresses are not mapped, so the host crashes on them as it would on a real card, and
// none is given out twice. In place of reusing one freed block, the allocator supposes that a new
// block may be any that was freed to the same stream.
#pragma once

#include <memory>
#include <optional>
#include <set>

#include "card/clock.h"

namespace simulated_card {

struct Access {
  Moment moment;
  Span span;
  bool writes;
  std::shared_ptr<const std::string> by;
  bool is_of_freed_block = false;
};

struct Block {
  Span span;
  std::shared_ptr<char> bytes;
  std::optional<Stream> home;  // The stream that it was allocated on. Pinned memory has none.
  std::set<Stream> recorded = {};
  std::vector<Access> accesses = {};  // Those that a later launch could still race with.
};

void* allocate_on_card(size_t size);
void* allocate_pinned(size_t size);
void free_block(void* address);
void record_stream(const void* address, Stream stream);

// Null if there is none. The caller holds `lock_cards()`.
Block* block_at(uintptr_t address);

// The host's way to the byte at this address, which keeps the block's bytes alive. Or null.
std::shared_ptr<char> bytes_at(const void* address);
bool is_pinned(const void* address);
int card_of(const void* address);

struct MemoryUse {
  int64_t current;
  int64_t peak;
};
MemoryUse memory_use(int card);
void reset_peak(int card);

// The n-th allocation on a card from now fails, once. Returns how many the last order had left.
int64_t fail_allocation(int64_t n);
void fail_all_allocations(bool fails);

}  // namespace simulated_card
