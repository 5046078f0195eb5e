#include "kernels/cuda_module.h"

#include <dlfcn.h>

#include <stdexcept>

#include "kernels/tiles.h"

namespace bucketred::kernels {
namespace {

void* driver_symbol(const char* name) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol) throw std::runtime_error(dlerror());
  return symbol;
}

// A function of the driver. A call throws unless it returns CUDA_SUCCESS.
template <typename... Arguments>
struct DriverCall {
  const char* name;
  int (*function)(Arguments...) = reinterpret_cast<int (*)(Arguments...)>(driver_symbol(name));

  void operator()(Arguments... arguments) const {
    const int status = function(arguments...);
    if (status == 0) return;
    const char* text = nullptr;
    reinterpret_cast<int (*)(int, const char**)>(driver_symbol("cuGetErrorString"))(status, &text);
    throw std::runtime_error(std::string(name) + " returned CUDA error " + std::to_string(status) +
                             " (" + (text ? text : "unknown") + ")");
  }
};

// As cuda.h declares them, with void* for each handle. The tests check them against that header.
struct Driver {
  static constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;

  DriverCall<unsigned> init{"cuInit"};
  DriverCall<int*, int> get_device{"cuDeviceGet"};
  DriverCall<int*, int, int> get_attribute{"cuDeviceGetAttribute"};
  DriverCall<void**, int> retain_context{"cuDevicePrimaryCtxRetain"};
  DriverCall<void*> push_context{"cuCtxPushCurrent_v2"};
  DriverCall<void**> pop_context{"cuCtxPopCurrent_v2"};
  DriverCall<void**, const void*> load_module{"cuModuleLoadData"};
  DriverCall<void**, void*, const char*> get_function{"cuModuleGetFunction"};
  DriverCall<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
             void**, void**>
      launch{"cuLaunchKernel"};
};

const Driver& driver() {
  static const Driver found;
  return found;
}

// The calling thread may have another device's context, or none yet.
class ContextGuard {
 public:
  explicit ContextGuard(void* context) { driver().push_context(context); }
  ContextGuard(const ContextGuard&) = delete;
  ~ContextGuard() {
    void* popped;
    driver().pop_context.function(&popped);
  }
};

}  // namespace

CudaModule::CudaModule(std::span<const CudaImage> images, int device) {
  int handle, major, minor;
  driver().init(0);
  driver().get_device(&handle, device);
  driver().get_attribute(&major, Driver::kCapabilityMajor, handle);
  driver().get_attribute(&minor, Driver::kCapabilityMinor, handle);
  driver().retain_context(&context_, handle);  // The one that torch uses.
  const int capability = 10 * major + minor;
  std::string refusals;
  for (const CudaImage& image : images) {
    if (capability < image.oldest || capability > image.newest) continue;
    try {
      load(image);
      return;
    } catch (const std::runtime_error& error) {
      refusals += (refusals.empty() ? "" : "; ") + image.name + ": " + error.what();
    }
  }
  throw std::runtime_error(refusals.empty() ? "no image for sm_" + std::to_string(capability)
                                            : refusals);
}

// The driver loads a kernel when it is first asked for, and may sync the device to do so. So all
// are fetched here, and none in the middle of a backward with collectives in flight.
void CudaModule::load(const CudaImage& image) {
  const std::string modes[] = {"pack", "unpack", "add"}, types[] = {"f16", "bf16", "f32", "f64"};
  const ContextGuard guard(context_);
  void* module;
  driver().load_module(&module, image.code.c_str());
  for (size_t mode = 0; mode < std::size(modes); ++mode) {
    for (size_t tensor = 0; tensor < std::size(types); ++tensor) {
      for (size_t bucket = 0; bucket < std::size(types); ++bucket) {
        const auto name = "bucketred_" + modes[mode] + "_" + types[tensor] + "_" + types[bucket];
        driver().get_function(&functions_[mode][tensor][bucket], module, name.c_str());
      }
    }
  }
}

void CudaModule::launch(const Job& job, void* stream) const {
  void* function = functions_[static_cast<int>(job.mode)][static_cast<int>(job.tensor_type)]
                             [static_cast<int>(job.bucket_type)];
  const ContextGuard guard(context_);
  const auto launch_batch = [&](const Batch& batch) {
    void* arguments[] = {const_cast<Batch*>(&batch)};
    driver().launch(function, batch.tiles, 1, 1, kThreads, 1, 1, 0, stream, arguments, nullptr);
  };
  visit_move(job, [&](auto move) { Tiling<decltype(move)>::for_each_batch(job, launch_batch); });
}

}  // namespace bucketred::kernels
