#pragma once

#include "comm/streams.h"
#include "core/access_order.h"
#include "shard/gather_backend.h"

namespace bucketred {

// One model's sharded weights on this rank: stage 3. Any thread may use it.
//
// It keeps whole the unit that is being read, a cap's worth of those read last, and a cap's worth
// of those expected next, but at least one of each. Letting go of a unit is safe at any moment:
// whoever still reads it holds its memory. See [Note: sharded tensors] for who asks.
class UnshardCache {
 public:
  struct Counts {
    int64_t gathers = 0, gathered_bytes = 0;
    int64_t unforeseen_gathers = 0;  // Started only when they were needed.
    int64_t wasted_gathers = 0;      // Started and not read.
  };

  UnshardCache(std::unique_ptr<GatherBackend> backend, int64_t cap)
      : backend_(std::move(backend)),
        cap_(cap),
        access_order_(units().size()),
        cached_(units().size()) {}

  const Units& units() const { return backend_->units(); }

  at::Tensor whole(size_t unit);

  // See [Note: writing shares]. Call `begin_writing` before its first barrier, `end_writing` before
  // its second, and `forget` after that: another thread may have gathered in between.
  void begin_writing();
  void end_writing();
  void forget();

  // It grows whenever what was gathered before may be out of date.
  uint64_t version() const { return version_; }
  bool is_writing() const { return is_writing_; }

  Counts counts();

 private:
  struct CachedUnit {
    std::unique_ptr<UnshardHandle> pending;
    at::Tensor whole;  // Once it is here.
    Streams streams;
  };

  void move_to(AccessOrder::Access access);
  std::vector<size_t> expected() const;
  void make_room(size_t unit, const std::vector<size_t>& expected);
  void drop_if(c10::function_ref<bool(size_t unit)> is_dropped);
  bool start(size_t unit);
  void synchronize(bool where_offloaded);

  const std::unique_ptr<GatherBackend> backend_;
  const int64_t cap_;
  AccessOrder access_order_;
  std::optional<AccessOrder::Access> current_;
  std::vector<CachedUnit> cached_;  // By unit.
  std::vector<size_t> present_;     // Those that are here or on their way, the last read first.
  int64_t present_bytes_ = 0;
  Counts counts_;
  std::atomic<uint64_t> version_ = 0;
  std::atomic<bool> is_writing_ = false;
};

}  // namespace bucketred
