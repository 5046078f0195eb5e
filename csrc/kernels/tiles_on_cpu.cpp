#include "kernels/tiles.h"

namespace bucketred::kernels {

void run_tiles_on_cpu(const Job& job) {
  visit_move(job, [&](auto move) {
    using Tiles = Tiling<decltype(move)>;
    Tiles::for_each_batch(job, [](const Batch& batch) {
      for (uint32_t tile = 0; tile < batch.tiles; ++tile) {
        for (int thread = 0; thread < kThreads; ++thread) Tiles::move_tile(batch, tile, thread);
      }
    });
  });
}

}  // namespace bucketred::kernels
