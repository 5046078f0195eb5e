// Loads images on the device that it is given, and launches every kernel from another thread.
#include <cstdio>
#include <thread>

#include "kernels/cuda_module.h"
#include "kernels/tiles.h"

using namespace bucketred::kernels;

namespace {

// More segments than one launch holds, and a last one of several tiles.
constexpr int kSegments = Batch::kMaxSegments + 1, kElements = kSegments + 9000;

template <typename M>
bool is_right(const CudaModule& module, Job job) {
  std::vector<typename M::Tensor> tensor(kElements, 6.f);
  std::vector<typename M::Bucket> bucket(kElements, 10.f);
  job.bucket = bucket.data();
  for (int at = 0; at < kSegments; ++at) {
    const int numel = at + 1 < kSegments ? 1 : kElements - at;
    job.segments.push_back({&tensor[at], at, numel, Segment::kDense, 0});
  }
  std::thread([&] { module.launch(job, reinterpret_cast<void*>(0x5150)); }).join();
  const double in_tensor = job.mode == Mode::pack ? 6 : job.mode == Mode::unpack ? 5 : 11;
  const double in_bucket = job.mode == Mode::pack ? 3 : 10;
  for (int at = 0; at < kElements; ++at) {
    if (static_cast<double>(tensor[at]) != in_tensor) return false;
    if (static_cast<double>(bucket[at]) != in_bucket) return false;
  }
  return true;
}

}  // namespace

int main(int, char** words) try {
  const CudaImage images[] = {{"a.cubin", 86, 89, "for 86"},
                              {"b.cubin", 80, 89, "for 80"},
                              {"c.ptx", 90, 9999, "refused"},
                              {"d.ptx", 100, 9999, "for 100"}};
  const CudaModule module(images, std::stoi(words[1]));
  int right = 0;
  for (Mode mode : {Mode::pack, Mode::unpack, Mode::add}) {
    for (Type tensor : {Type::f16, Type::bf16, Type::f32, Type::f64}) {
      for (Type bucket : {Type::f16, Type::bf16, Type::f32, Type::f64}) {
        const Job job{mode, tensor, bucket, nullptr, 0.5, {}, {}};
        visit_move(job, [&](auto move) { right += is_right<decltype(move)>(module, job); });
      }
    }
  }
  std::printf("%d right, with an argument of %zu bytes\n", right, sizeof(Batch));
} catch (const std::runtime_error& error) {
  std::printf("threw: %s\n", error.what());
}
