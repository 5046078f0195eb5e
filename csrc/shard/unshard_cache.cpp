#include "shard/unshard_cache.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "autograd/compat.h"
#include "shard/scope.h"

namespace bucketred {

at::Tensor UnshardCache::whole(size_t unit) {
  at::Tensor whole;
  backend_->run_locked([&] {
    const bool has_gradients = c10::GradMode::is_enabled();
    const c10::InferenceMode normal_tensors(false);
    const c10::AutoGradMode as_it_was(has_gradients);  // The scheduler goes by it.
    const AccessOrder::Access access{unit, autograd::Task::current().has_value()};
    try {
      if (std::exchange(current_, access) != access) move_to(access);
      backend_->before_read(unit);
      CachedUnit& entry = cached_[unit];
      if (entry.pending) entry.whole = std::exchange(entry.pending, nullptr)->get();
      entry.streams.join(entry.whole.device());
      Streams::use(entry.whole);
      whole = entry.whole;
    } catch (...) {
      current_.reset();
      drop_if([&](size_t each) { return !cached_[each].whole.defined(); });
      throw;
    }
  });
  return whole;
}

void UnshardCache::move_to(AccessOrder::Access access) {
  access_order_.note(access);
  const std::vector<size_t> next = expected();
  make_room(access.unit, next);
  if (start(access.unit)) ++counts_.unforeseen_gathers;
  const auto found = std::ranges::find(present_, access.unit);
  std::rotate(present_.begin(), found, found + 1);
  for (size_t unit : next) start(unit);
}

std::vector<size_t> UnshardCache::expected() const {
  constexpr size_t kMost = 4;  // A longer run of small units is a longer bet.
  std::vector<size_t> next;
  if (backend_->prefetch() == GatherBackend::Prefetch::none) return next;
  bool may_exceed = backend_->prefetch() == GatherBackend::Prefetch::beyond_cap;
  AccessOrder::Cursor cursor = access_order_.now();
  for (int64_t bytes = 0; next.size() < kMost;) {
    const std::optional<size_t> unit = access_order_.next(cursor);
    if (!unit) break;
    bytes += units()[*unit].bytes();
    if (bytes > cap_ && !next.empty() && !std::exchange(may_exceed, false)) break;
    next.push_back(*unit);
  }
  return next;
}

void UnshardCache::make_room(size_t unit, const std::vector<size_t>& expected) {
  // Those that were started and never read come last.
  if (present_bytes_ <= cap_ && (present_.empty() || !cached_[present_.back()].pending)) return;
  int64_t bytes = 0;
  drop_if([&](size_t each) {
    if (each == unit || std::ranges::count(expected, each)) return false;
    counts_.wasted_gathers += cached_[each].pending != nullptr;
    if (cached_[each].pending) return true;
    const bool is_latest = bytes == 0;
    return (bytes += units()[each].bytes()) > cap_ && !is_latest;
  });
}

void UnshardCache::drop_if(c10::function_ref<bool(size_t unit)> is_dropped) {
  std::erase_if(present_, [&](size_t unit) {
    if (!is_dropped(unit)) return false;
    cached_[unit] = {};
    present_bytes_ -= units()[unit].bytes();
    return true;
  });
}

// Returns false if the unit is here or on its way already.
bool UnshardCache::start(size_t unit) {
  CachedUnit& entry = cached_[unit];
  if (entry.pending || entry.whole.defined()) return false;
  entry.pending = backend_->start(unit);
  present_.push_back(unit);
  present_bytes_ += units()[unit].bytes();
  ++counts_.gathers;
  counts_.gathered_bytes += units()[unit].bytes();
  return true;
}

void UnshardCache::forget() {
  backend_->run_locked([&] {
    ++version_;
    backend_->writer = std::thread::id();
    access_order_.note_end();
    current_.reset();
    drop_if([&](size_t unit) {
      counts_.wasted_gathers += cached_[unit].pending != nullptr;
      return true;
    });
    backend_->host_buffers.clear();
  });
}

void UnshardCache::begin_writing() {
  is_writing_ = true;
  Scope::trim_log();
  forget();
  backend_->writer = std::this_thread::get_id();
  synchronize(/*where_offloaded=*/true);  // The device may still be copying from a share.
}

void UnshardCache::end_writing() {
  is_writing_ = false;
  if (!backend_->order_reads_after_write()) synchronize(/*where_offloaded=*/false);
}

void UnshardCache::synchronize(bool where_offloaded) {
  std::unordered_set<c10::Device> done;
  for (const Unit& unit : units()) {
    if (unit.device.is_cpu() || (where_offloaded && !unit.share.is_cpu())) continue;
    if (!done.insert(unit.device).second) continue;
    c10::impl::VirtualGuardImpl(unit.device.type()).getStream(unit.device).synchronize();
  }
}

UnshardCache::Counts UnshardCache::counts() {
  Counts counts;
  backend_->run_locked([&] { counts = counts_; });
  return counts;
}

}  // namespace bucketred
