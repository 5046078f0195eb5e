// Torch's header for its Gloo back end includes Gloo's own, which torch does not ship. The build
// puts empty files in their place, and these declarations let it parse. None of them is used.
#pragma once
#pragma GCC system_header

#include <chrono>
#include <string>
#include <vector>

namespace gloo {

struct Context {
  void setTimeout(std::chrono::milliseconds);
};

namespace transport {
class Device;
class UnboundBuffer {};
}  // namespace transport

namespace rendezvous {
struct Store {
  static const std::chrono::milliseconds kDefaultTimeout;
  virtual std::vector<char> get(const std::string&) = 0;
  virtual void set(const std::string&, const std::vector<char>&) = 0;
  virtual void wait(const std::vector<std::string>&) = 0;
  virtual void wait(const std::vector<std::string>&, const std::chrono::milliseconds&) = 0;
};
}  // namespace rendezvous

}  // namespace gloo

namespace c10d {
struct ProcessGroupStatus {};
}  // namespace c10d

#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace c10d {
TORCH_DECLARE_TYPED_REGISTRY(GlooAllreduceRegistry, c10::DeviceType, ProcessGroupGloo::AsyncWork,
                             c10::intrusive_ptr, std::shared_ptr<gloo::Context>,
                             std::vector<at::Tensor>&, ReduceOp, uint32_t, uint64_t,
                             std::chrono::milliseconds);
}
