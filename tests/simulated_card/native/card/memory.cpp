#include "card/memory.h"

#include <c10/util/Exception.h>

#include <cstring>
#include <map>
#include <utility>

#include "card/findings.h"
#include "card/process.h"
#include "card/streams.h"

namespace simulated_card {
namespace {

constexpr size_t kGranule = 512;  // Torch rounds sizes up to this.
constexpr size_t kHostAlignment = 64;

struct Memory {
  std::map<uintptr_t, Block> blocks;
  // Beyond the 48 bits that a process can map, unless it asks for more.
  uintptr_t next_address = uintptr_t{1} << 52;
  // For the pool of each stream, each stream's last access to a block that was freed to it.
  std::map<Stream, std::map<Stream, Access>> freed;
  MemoryUse use[kMaxCards] = {};
  int64_t allocations_until_failure = 0;
  bool fails_all = false;
};

Memory& memory() { return immortal<Memory>(); }

size_t rounded_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// All ones is NaN in every floating-point type.
std::shared_ptr<char> garbage(size_t size) {
  auto* bytes = static_cast<char*>(aligned_alloc(kHostAlignment, rounded_up(size, kHostAlignment)));
  TORCH_CHECK(bytes, "The host has no room for ", size, " bytes of the simulated card.");
  std::memset(bytes, 0xff, size);
  return {bytes, free};
}

void inherit_from_freed_blocks(Block& block) {
  auto& freed = memory().freed[*block.home];
  std::erase_if(freed, [](const auto& each) { return all_threads_have_seen(each.second.moment); });
  for (const auto& [stream, access] : freed) {
    block.accesses.push_back({access.moment, block.span, access.writes, access.by, true});
  }
}

// The allocator holds a block back until its recorded streams have got to where they are now.
void leave_to_later_blocks(const Block& block) {
  auto& freed = memory().freed[*block.home];
  for (const Access& access : block.accesses) {
    const auto is_waited_for = [&](Stream stream) { return has_seen(stream, access.moment); };
    if (access.is_of_freed_block || std::ranges::any_of(block.recorded, is_waited_for)) continue;
    Access& last = freed.try_emplace(access.moment.stream, access).first->second;
    if (last.moment.tick < access.moment.tick) last = access;
  }
}

}  // namespace

void* allocate_on_card(size_t size) {
  note_use();
  const Stream home = current_stream();
  maybe_stall(home.card);
  std::shared_ptr<char> bytes = garbage(size);
  const auto lock = lock_cards();
  Memory& all = memory();
  const bool is_chosen = all.allocations_until_failure > 0 && --all.allocations_until_failure == 0;
  TORCH_CHECK_WITH(OutOfMemoryError, !is_chosen && !all.fails_all,
                   "CUDA out of memory. The simulated card was told to refuse these ", size,
                   " bytes", native_callers(), ".");
  count("allocations", "card " + std::to_string(home.card));
  const uintptr_t address = all.next_address;
  all.next_address += rounded_up(size, kGranule) + kGranule;
  Block block{{address, address + size}, std::move(bytes), home};
  inherit_from_freed_blocks(block);
  all.blocks.emplace(address, std::move(block));
  MemoryUse& use = all.use[home.card];
  use.current += rounded_up(size, kGranule);
  use.peak = std::max(use.peak, use.current);
  return reinterpret_cast<void*>(address);
}

void* allocate_pinned(size_t size) {
  note_use();
  maybe_stall(card_or_current());
  count("pinned allocations");
  const std::shared_ptr<char> bytes = garbage(size);
  const Span span = Span::at(bytes.get(), size);
  const auto lock = lock_cards();
  memory().blocks.emplace(span.begin, Block{span, bytes, std::nullopt});
  return bytes.get();
}

void free_block(void* address) {
  if (!address) return;
  const auto lock = lock_cards();
  const auto node = memory().blocks.extract(reinterpret_cast<uintptr_t>(address));
  const Block& block = node.mapped();
  if (!block.home) return;
  memory().use[block.home->card].current -= rounded_up(block.span.size(), kGranule);
  leave_to_later_blocks(block);
}

void record_stream(const void* address, Stream stream) {
  const auto lock = lock_cards();
  count("recorded streams");
  Block* const block = block_at(reinterpret_cast<uintptr_t>(address));
  if (block && block->home != stream) block->recorded.insert(stream);
}

Block* block_at(uintptr_t address) {
  const auto after = memory().blocks.upper_bound(address);
  if (after == memory().blocks.begin()) return nullptr;
  Block& block = std::prev(after)->second;
  return address < block.span.end ? &block : nullptr;
}

std::shared_ptr<char> bytes_at(const void* address) {
  const auto lock = lock_cards();
  const auto number = reinterpret_cast<uintptr_t>(address);
  const Block* const block = block_at(number);
  if (!block) return nullptr;
  return {block->bytes, block->bytes.get() + (number - block->span.begin)};
}

bool is_pinned(const void* address) {
  const auto lock = lock_cards();
  const Block* const block = block_at(reinterpret_cast<uintptr_t>(address));
  return block && !block->home;
}

int card_of(const void* address) {
  const auto lock = lock_cards();
  const Block* const block = block_at(reinterpret_cast<uintptr_t>(address));
  return block && block->home ? block->home->card : card_or_current();
}

MemoryUse memory_use(int card) {
  const auto lock = lock_cards();
  return memory().use[card_or_current(card)];
}

void reset_peak(int card) {
  const auto lock = lock_cards();
  MemoryUse& use = memory().use[card_or_current(card)];
  use.peak = use.current;
}

int64_t fail_allocation(int64_t n) {
  const auto lock = lock_cards();
  return std::exchange(memory().allocations_until_failure, n);
}

void fail_all_allocations(bool fails) {
  const auto lock = lock_cards();
  memory().fails_all = fails;
}

}  // namespace simulated_card
