#include "card/launch.h"

#include <c10/util/Exception.h>

#include "card/findings.h"
#include "card/memory.h"
#include "card/pending.h"
#include "card/process.h"
#include "card/streams.h"

namespace simulated_card {
namespace {

std::string in_words(const Access& access) {
  return c10::str(access.writes ? "a write" : "a read", " on ", access.moment.stream.name(), " by ",
                  *access.by);
}

void report_if_they_conflict(const Access& earlier, const Access& later) {
  if (earlier.is_of_freed_block && later.writes) {
    report(c10::str("reuse: memory was freed after ", in_words(earlier),
                    ", and the allocator may have handed it out for ", in_words(later),
                    ". Neither a wait nor record_stream keeps them apart."));
  } else if (!earlier.is_of_freed_block && (earlier.writes || later.writes)) {
    report(c10::str("race: nothing orders ", in_words(earlier), " before ", in_words(later), " (",
                    later.span.size(), " bytes)."));
  }
}

}  // namespace

Launch::Launch(Stream stream, const char* total, const std::string& name)
    : name_(std::make_shared<const std::string>(name + native_callers())) {
  maybe_stall(stream.card);
  count(total, name);
  moment_ = advance(stream);
}

void Launch::touch(Span span, bool writes) const {
  if (span.size() == 0) return;
  finish_conflicting(span, writes);
  const auto lock = lock_cards();
  Block* const block = block_at(span.begin);
  if (!block || !block->span.covers(span)) {
    const std::string text = "CUDA error: an illegal memory access by " + describe() + ".";
    report(text);
    TORCH_CHECK(false, text);
  }
  const Access mine{moment_, span, writes, name_};
  std::erase_if(block->accesses, [&](const Access& earlier) {
    if (all_threads_have_seen(earlier.moment)) return true;
    if (!earlier.span.overlaps(span)) return false;
    if (!has_seen(moment_.stream, earlier.moment)) {
      report_if_they_conflict(earlier, mine);
      return false;
    }
    // Whatever races with the earlier access from now on also races with this one.
    return span.covers(earlier.span) && (writes || !earlier.writes);
  });
  block->accesses.push_back(mine);
}

std::string Launch::describe() const { return *name_ + " on " + moment_.stream.name(); }

}  // namespace simulated_card
