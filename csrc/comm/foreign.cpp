#include "comm/foreign.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>
#include <mutex>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace bucketred::foreign {
namespace {

// Every call passes this key just before its device's kernel, and torch leaves it free for these
// operators.
constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;

std::atomic<Listener> current_listener = nullptr;
std::atomic<uint64_t> unnumbered = 0;

// That of the first tensor. Lists may be empty, as a gather's outputs are on most ranks.
std::optional<c10::DeviceType> device_type_in(c10::ArrayRef<c10::IValue> values) {
  for (const c10::IValue& value : values) {
    if (value.isTensor()) return value.toTensor().device().type();
    if (!value.isList()) continue;
    if (const auto type = device_type_in(value.toListRef())) return type;
  }
  return std::nullopt;
}

void tell_listener(const c10::FunctionSchema& schema, const torch::jit::Stack& stack) {
  const auto arguments = torch::jit::last(stack, schema.arguments().size());
  const auto argument = [&](const char* name) {
    const std::optional<int> index = schema.argumentIndexWithName(name);
    return index ? &arguments[*index] : nullptr;
  };
  const auto group = argument("process_group")->toCustomClass<c10d::ProcessGroup>();
  const std::optional<c10::DeviceType> type = device_type_in(arguments);
  if (group->getSize() == 1 || !type || type == at::kMeta || !group->hasBackends()) return;

  const bool is_ordered = group->getBackend(*type)->getBackendName() != "gloo";
  const std::string& name = group->getGroupName();
  const c10::IValue* peer = argument("dst") ? argument("dst") : argument("src");
  if (!peer) return current_listener.load()({{name, group->getSize()}, is_ordered});
  const int64_t own = group->getRank(), other = peer->toInt();
  const Rendezvous pair(c10::str(name, " ", std::min(own, other), " ", std::max(own, other)), 2);
  announce({pair, is_ordered, name});
}

void before_launch(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  if (OwnLaunches::depth == 0) tell_listener(op.schema(), *stack);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

}  // namespace

void listen(Listener listener) {
  current_listener = listener;
  static std::once_flag once;
  std::call_once(once, [] {
    // Never destroyed: threads may still launch while the process exits.
    auto* library = new torch::Library(torch::Library::IMPL, "c10d", kKey, __FILE__, __LINE__);
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      if (!name.name.starts_with("c10d::")) continue;
      const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
      if (!op || !op->schema().argumentIndexWithName("process_group")) continue;
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<before_launch>());
    }
  });
}

void announce(const Collective& collective) {
  unnumbered += collective.is_ordered;
  if (const Listener listener = current_listener) listener(collective);
}

uint64_t count_unnumbered() { return unnumbered; }

}  // namespace bucketred::foreign
