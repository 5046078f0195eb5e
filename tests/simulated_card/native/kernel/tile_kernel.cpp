// Stands where csrc/kernels/cuda.cu does in a CUDA build. It makes the same launches, and runs the
// kernel's own body for every block and thread.
#include <span>

#include "card/launch.h"
#include "card/memory.h"
#include "card/streams.h"
#include "kernels/tiles.h"

namespace bucketred::kernels {
namespace {

namespace card = simulated_card;

int64_t extent_of(const Segment& segment, const Batch& batch) {
  if (segment.layout == Segment::kDense) return segment.numel;
  return locate(batch.layouts[segment.layout], segment.numel - 1) + 1;
}

// Tells the race checker of all that the batch touches, and gives it the host's addresses.
Batch launch(Batch batch, int device, bool packs, size_t tensor_bytes, size_t bucket_bytes) {
  const card::Launch kernel(card::current_stream(device), "launches", "move_tiles");
  for (Segment& segment : std::span(batch.segments, batch.count)) {
    const char* const run = static_cast<char*>(batch.bucket) + segment.offset * bucket_bytes;
    kernel.touch(card::Span::at(run, segment.numel * bucket_bytes), packs);
    if (!segment.tensor) continue;
    kernel.touch(card::Span::at(segment.tensor, extent_of(segment, batch) * tensor_bytes), !packs);
    segment.tensor = card::bytes_at(segment.tensor).get();
  }
  if (batch.flags) kernel.touch(card::Span::at(batch.flags, batch.count), true);
  batch.flags = reinterpret_cast<bool*>(card::bytes_at(batch.flags).get());
  batch.bucket = card::bytes_at(batch.bucket).get();
  return batch;
}

}  // namespace

[[gnu::visibility("default")]] void run_on_cuda(const Job& job, int device) {
  visit_move(job, [&]<typename M>(M) {
    Tiling<M>::for_each_batch(job, [&](const Batch& on_card) {
      const Batch batch = launch(on_card, device, M::kPacks, sizeof(typename M::Tensor),
                                 sizeof(typename M::Bucket));
      for (uint32_t tile = 0; tile < batch.tiles; ++tile) {
        for (int thread = 0; thread < kThreads; ++thread) Tiling<M>::move_tile(batch, tile, thread);
      }
    });
  });
}

[[gnu::visibility("default")]] bool cuda_kernels_run_on(int) { return true; }

}  // namespace bucketred::kernels
