// The CUDA kernel's body and the cutting of a job into launches. All of it also runs on the host,
// so that its indexing is tested where there is no GPU.
#pragma once

#include "kernels/element.h"

#ifdef __CUDA_ARCH__
#define BUCKETRED_UNROLL _Pragma("unroll")
#else
#define BUCKETRED_UNROLL
#endif

namespace bucketred::kernels {

constexpr int kThreads = 256;
constexpr int kVectorBytes = 16;
constexpr int kVectorsInFlight = 4;

// The segments of one launch. It is passed by value, as the kernel's argument, so a launch needs
// no allocation and no copy to the device.
struct Batch {
  static constexpr int kMaxSegments = 108;
  static constexpr int kMaxLayouts = 4;

  void* bucket;
  bool* flags;  // Null, or that of the first segment.
  double scale;
  int count;
  uint32_t tiles;
  Segment segments[kMaxSegments];
  Layout layouts[kMaxLayouts];
};
static_assert(sizeof(Batch) <= 4096, "the limit on kernel arguments that every driver meets");

// A block handles one tile of one segment.
template <typename M>
struct Tiling {
  using From = typename M::From;
  using To = typename M::To;

  // Enough elements for 16-byte accesses on the narrower side.
  static constexpr int kLanes =
      kVectorBytes / (sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
  static constexpr int kTile = kThreads * kVectorsInFlight * kLanes;

  template <typename T>
  struct alignas(kVectorBytes) Vector {
    T lane[kLanes];
  };

  // `flag` may be null. All threads that raise it write the same value.
  C10_HOST_DEVICE static void check(const To& written, bool* flag) {
    if (flag && is_nonfinite(written)) *flag = true;
  }

  // Moves the whole vectors of a tile; `from` is null for zeros. All loads go before the first
  // store, to keep several in flight.
  C10_HOST_DEVICE static void move_vectors(const From* from, To* to, int vectors, int thread,
                                           typename M::Math scale, bool* flag) {
    Vector<From> in[kVectorsInFlight] = {};
    Vector<To> out[kVectorsInFlight] = {};
    BUCKETRED_UNROLL
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const int at = i * kThreads + thread;
      if (at >= vectors) continue;
      if (from) in[i] = reinterpret_cast<const Vector<From>*>(from)[at];
      if (M::kAdds) out[i] = reinterpret_cast<const Vector<To>*>(to)[at];
    }
    BUCKETRED_UNROLL
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const int at = i * kThreads + thread;
      if (at >= vectors) continue;
      BUCKETRED_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        M::apply(in[i].lane[lane], out[i].lane[lane], scale);
      reinterpret_cast<Vector<To>*>(to)[at] = out[i];
      if (!flag) continue;
      BUCKETRED_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) check(out[i].lane[lane], flag);
    }
  }

  C10_HOST_DEVICE static void move_tile(const Batch& batch, uint32_t tile, int thread) {
    int low = 0;
    for (int high = batch.count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (batch.segments[middle].first_tile <= tile) {
        low = middle;
      } else {
        high = middle;
      }
    }
    const Segment& segment = batch.segments[low];
    const int64_t start = int64_t{tile - segment.first_tile} * kTile;
    const int64_t left = segment.numel - start;
    const int count = left < kTile ? static_cast<int>(left) : kTile;
    const auto scale = static_cast<typename M::Math>(batch.scale);
    auto* bucket = static_cast<typename M::Bucket*>(batch.bucket) + segment.offset + start;
    auto* tensor = static_cast<typename M::Tensor*>(segment.tensor);
    bool* flag = M::kPacks && batch.flags ? batch.flags + low : nullptr;

    if (segment.layout != Segment::kDense) {
      for (int i = thread; i < count; i += kThreads) {
        auto* element = tensor + locate(batch.layouts[segment.layout], start + i);
        M::apply(*M::from(element, bucket + i), *M::to(element, bucket + i), scale);
        check(*M::to(element, bucket + i), flag);
      }
      return;
    }
    if (tensor) tensor += start;
    const From* from = M::from(tensor, bucket);
    To* to = M::to(tensor, bucket);
    const uintptr_t addresses = reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to);
    const int vectors = addresses % kVectorBytes == 0 ? count / kLanes : 0;
    move_vectors(from, to, vectors, thread, scale, flag);
    for (int i = vectors * kLanes + thread; i < count; i += kThreads) {
      M::apply(from ? from[i] : From{}, to[i], scale);
      check(to[i], flag);
    }
  }

#ifndef __CUDACC_RTC__
  // Calls `launch` with as few batches as hold the job.
  template <typename Launch>
  static void for_each_batch(const Job& job, const Launch& launch) {
    Batch batch{job.bucket, job.flags, job.scale, 0, 0, {}, {}};
    int layouts = 0;
    for (Segment segment : job.segments) {
      const bool strided = segment.layout != Segment::kDense;
      int place = 0;
      while (strided && place < layouts && batch.layouts[place] != job.layouts[segment.layout]) {
        ++place;
      }
      if (batch.count == Batch::kMaxSegments || place == Batch::kMaxLayouts) {
        launch(batch);
        if (batch.flags) batch.flags += batch.count;
        batch.count = layouts = place = 0;
        batch.tiles = 0;
      }
      if (strided) {
        batch.layouts[place] = job.layouts[segment.layout];
        layouts += place == layouts;
        segment.layout = place;
      }
      segment.first_tile = batch.tiles;
      batch.tiles += static_cast<uint32_t>((segment.numel + kTile - 1) / kTile);
      batch.segments[batch.count++] = segment;
    }
    if (batch.count > 0) launch(batch);
  }
#endif
};

}  // namespace bucketred::kernels
