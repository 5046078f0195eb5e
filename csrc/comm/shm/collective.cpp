#include "comm/shm/collective.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "kernels/sum.h"

namespace bucketred::shm {
namespace {

using Kind = Call::Kind;
using Targets = c10::SmallVector<void*, 16>;

Targets outputs_at(Segment& segment, std::span<const Call> calls, uint64_t offset) {
  Targets targets;
  for (const Call& call : calls) targets.push_back(segment.at(call.output + offset));
  return targets;
}

void sum(Segment& segment, std::span<const Call> calls, uint64_t chunk, uint64_t offset,
         uint64_t bytes, const Targets& targets) {
  c10::SmallVector<kernels::Addend, 16> addends;
  for (const Call& call : calls) {
    if (!call.zero_chunks[chunk]) addends.push_back({segment.at(call.input + offset), call.scale});
  }
  if (!addends.empty()) kernels::sum(calls.front().type, addends, targets, bytes);
}

void copy(const void* source, uint64_t bytes, const Targets& targets) {
  for (void* target : targets) {
    if (target != source) std::memcpy(target, source, bytes);
  }
}

// A difference would be a fault of ours, which must not become a write out of bounds.
void check_in_step(bool are_alike) {
  if (are_alike) return;
  throw Error(Error::Kind::peer_lost,
              "The ranks are out of step: they have launched different collectives. Check that all "
              "run the same version of bucketred.");
}

void copy_between(Segment& segment, std::span<const Call> calls, size_t sender, size_t receiver) {
  const auto table_of = [&](size_t rank) {
    return reinterpret_cast<const Call::Part*>(segment.at(calls[rank].input));
  };
  const Call::Part from = table_of(sender)[receiver],
                   to = table_of(receiver)[calls.size() + sender];
  check_in_step(from.bytes == to.bytes);
  if (to.bytes > 0) copy(segment.at(from.address), to.bytes, {segment.at(to.address)});
}

}  // namespace

// Small enough that the ranks share a collective evenly, and large enough to be worth claiming.
uint64_t Call::chunk_bytes() const {
  constexpr uint64_t kStep = kChunkUnit * kMaxChunks;
  return kChunkUnit * std::max<uint64_t>(1, (bytes + kStep - 1) / kStep);
}

void run_chunk(Segment& segment, std::span<const Call> calls, uint64_t chunk) {
  const Call& first = calls.front();
  const auto shape = [](const Call& c) { return std::tuple(c.kind, c.type, c.source, c.bytes); };
  for (const Call& call : calls) check_in_step(shape(call) == shape(first));
  uint64_t offset = chunk * first.chunk_bytes();
  const uint64_t end = std::min(first.bytes, offset + first.chunk_bytes());
  if (first.kind == Kind::all_reduce) {
    return sum(segment, calls, chunk, offset, end - offset, outputs_at(segment, calls, offset));
  }
  if (first.kind == Kind::broadcast) {
    return copy(segment.at(calls[first.source].input + offset), end - offset,
                outputs_at(segment, calls, offset));
  }
  if (first.kind == Kind::all_to_all) {
    for (uint64_t pair = offset / Call::kChunkUnit; pair < end / Call::kChunkUnit; ++pair) {
      copy_between(segment, calls, pair % calls.size(), pair / calls.size());
    }
    return;
  }

  // The larger tensor has a share for each rank, and a chunk may span several.
  const uint64_t share = first.bytes / calls.size();
  while (offset < end) {
    const Call& owner = calls[offset / share];
    const uint64_t within = offset % share, bytes = std::min(end - offset, share - within);
    if (first.kind == Kind::reduce_scatter) {
      sum(segment, calls, chunk, offset, bytes, {segment.at(owner.output + within)});
    } else {
      copy(segment.at(owner.input + within), bytes, outputs_at(segment, calls, offset));
    }
    offset += bytes;
  }
}

}  // namespace bucketred::shm
