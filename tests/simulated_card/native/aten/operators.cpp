// Every other ATen operator: one launch, which runs the CPU's kernel over the card's bytes.
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "aten/generators.h"
#include "aten/install.h"
#include "aten/tensors.h"
#include "card/streams.h"

namespace simulated_card {
namespace {

using Names = std::set<std::string_view>;

// The host needs their result, or its size.
const Names kSyncing{"_coalesce",  "_local_scalar_dense",
                     "_to_sparse", "_unique",
                     "_unique2",   "bincount",
                     "equal",      "masked_select",
                     "nonzero",    "repeat_interleave",
                     "unique_dim", "unique_consecutive"};

// Their CPU kernels touch no element themselves, so they can take a card's tensors. So can views.
const Names kForAnyDevice{"is_set_to", "native_dropout", "set_"};

// Most kernels for sparse tensors work through dense operators. These do not.
const Names kSparseLoops{"_coalesce", "add",  "add_",        "addmm", "index_select", "mm",
                         "mul",       "mul_", "sparse_mask", "sub",   "sub_"};

// Calls `visit` on each tensor in the value, which may replace it.
template <typename Visit>
void for_each_tensor(c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.extract(i);
      for_each_tensor(item, visit);
      list.set(i, std::move(item));
    }
    value = std::move(list);
  }
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// The CPU's kernel would round the factor to the type of a 16-bit tensor.
void scale_as_on_cuda(torch::jit::Stack& stack) {
  const double factor = torch::jit::pop(stack).toDouble();
  for (const at::Tensor& each : torch::jit::pop(stack).toTensorVector()) {
    const bool is_narrow = at::isReducedFloatingType(each.scalar_type());
    is_narrow ? each.copy_(each.to(at::kFloat).mul_(factor)) : each.mul_(factor);
  }
}

// Where an operator's arguments are.
struct Survey {
  std::optional<c10::Device> card;
  std::optional<c10::Device> stranger;  // The device of a tensor that CUDA would refuse beside it.
  bool has_mask = false;
  bool has_sparse = false;

  void add(const c10::Argument& argument, c10::IValue& value) {
    if (value.isDevice() && value.toDevice().is_cuda()) card = device_of(value.toDevice().index());
    const bool is_index = value.isOptionalTensorList();
    const bool may_be_scalar = value.isTensor() && !is_written(argument);
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      has_mask |= is_index && tensor.scalar_type() == at::kBool;
      has_sparse |= tensor.is_sparse();
      if (tensor.is_cuda() && !card) card = tensor.device();
      const bool is_welcome = tensor.is_cuda() ? tensor.device() == card
                                               : is_index || (may_be_scalar && tensor.dim() == 0);
      if (!is_welcome) stranger = tensor.device();
    });
  }
};

// The CPU tensors that stand for one launch's arguments. They alias each other as those do.
class StandIns {
 public:
  explicit StandIns(const Launch& launch) : launch_(launch) {}

  at::Tensor of(const at::Tensor& tensor, bool writes) {
    touch(launch_, tensor, writes);
    const auto [found, is_new] = entries_.try_emplace(tensor.unsafeGetTensorImpl());
    Entry& entry = found->second;
    if (is_new && tensor.is_sparse()) {
      entry = {tensor, on_host(tensor)};
    } else if (is_new) {
      c10::Storage& storage = storages_[tensor.storage().unsafeGetStorageImpl()];
      if (!storage) storage = on_host(tensor.storage());
      entry = {tensor, view_like(tensor, storage), storage.data()};
    }
    entry.is_written |= writes;
    return entry.on_host;
  }

  // The kernel may have resized what it wrote to.
  void write_back() const {
    for (const auto& [key, entry] : entries_) {
      if (entry.is_written) entry.on_card.is_sparse() ? adopt_sparse(entry) : adopt_shape(entry);
    }
  }

  at::Tensor result_on_card(const at::Tensor& result) const {
    for (const auto& [key, entry] : entries_) {
      if (entry.on_host.is_same(result)) return entry.on_card;
    }
    return result.is_cpu() ? to_card(result, launch_) : result;
  }

 private:
  struct Entry {
    at::Tensor on_card;
    at::Tensor on_host;
    const void* bytes = nullptr;
    bool is_written = false;
  };

  void adopt_shape(const Entry& entry) const {
    const at::Tensor& host = entry.on_host;
    const bool has_moved = host.storage().data() != entry.bytes;
    const bool is_reshaped =
        host.sizes() != entry.on_card.sizes() || host.strides() != entry.on_card.strides();
    if (!has_moved && !is_reshaped) return;
    resize_tensor(entry.on_card, host.sizes(), host.strides());
    touch(launch_, entry.on_card, /*writes=*/true);
    if (has_moved) on_host(entry.on_card).copy_(host);
  }

  void adopt_sparse(const Entry& entry) const {
    const at::Tensor& host = entry.on_host;
    auto& sparse = *static_cast<at::SparseTensorImpl*>(entry.on_card.unsafeGetTensorImpl());
    sparse.raw_resize_(host.sparse_dim(), host.dense_dim(), host.sizes());
    sparse.set_indices_and_values_unsafe(to_card(host._indices(), launch_),
                                         to_card(host._values(), launch_));
    sparse.set_coalesced(host.is_coalesced());
  }

  const Launch& launch_;
  std::unordered_map<const c10::TensorImpl*, Entry> entries_;
  std::unordered_map<const c10::StorageImpl*, c10::Storage> storages_;
};

class KernelOnCpu final : public c10::OperatorKernel {
 public:
  explicit KernelOnCpu(std::string name)
      : name_(std::move(name)),
        is_foreach_(name_.starts_with("_foreach_")),
        syncs_(kSyncing.contains(name_)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const std::vector<c10::Argument>& arguments = op.schema().arguments();
    const size_t first = stack->size() - arguments.size();
    Survey survey;
    for (size_t i = 0; i < arguments.size(); ++i) survey.add(arguments[i], (*stack)[first + i]);
    if (is_foreach_ && (survey.stranger || survey.has_sparse)) {  // A loop, as on CUDA.
      return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    }
    const c10::Device card = survey.card.value_or(device_of());
    TORCH_CHECK(!survey.stranger, "Expected all tensors to be on the same device, but found at ",
                "least two devices, ", card, " and ", *survey.stranger, "! (in ", name_, ")");

    const c10::DeviceGuard guard(card);
    const InsideCard inside;
    const Launch launch(current_stream(), name_ == "_local_scalar_dense" ? "copies" : "launches",
                        name_);
    StandIns stand_ins(launch);
    for (size_t i = 0; i < arguments.size(); ++i) {
      move_to_host(arguments[i], (*stack)[first + i], stand_ins);
    }
    if (syncs_ || (survey.has_mask && name_ == "index")) {
      host_waits(record(current_stream()), name_, /*is_avoidable=*/true);
    }
    const bool scales = name_ == "_foreach_mul_" && stack->back().isDouble();
    scales ? scale_as_on_cuda(*stack) : op.callBoxed(stack);
    stand_ins.write_back();
    for (size_t i = first; i < stack->size(); ++i) {
      for_each_tensor((*stack)[i],
                      [&](at::Tensor& each) { each = stand_ins.result_on_card(each); });
    }
  }

 private:
  void move_to_host(const c10::Argument& argument, c10::IValue& value, StandIns& stand_ins) const {
    if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (value.isGenerator()) {
      value = cpu_generator_of(value.toGenerator());
    } else if (value.isNone() && argument.name() == "generator") {
      value = cpu_generator_of(default_generator(-1));
    }
    const bool writes = is_written(argument);
    for_each_tensor(value, [&](at::Tensor& tensor) {
      // Autograd leaves this to the kernel, for these operators alone.
      if (writes && is_foreach_ && !tensor.is_inference()) {
        tensor.unsafeGetTensorImpl()->bump_version();
      }
      if (tensor.is_cuda()) tensor = stand_ins.of(tensor, writes);
    });
  }

  const std::string name_;
  const bool is_foreach_;
  const bool syncs_;
};

template <c10::DispatchKey key>
void pass_on(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(key), stack);
}

template <c10::DispatchKey key>
torch::CppFunction kernel_for(const std::string& name, bool is_for_any_device) {
  if (is_for_any_device) return torch::CppFunction::makeFromBoxedFunction<pass_on<key>>();
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<KernelOnCpu>(name));
}

bool is_view(const c10::FunctionSchema& schema) {
  const std::vector<c10::Argument>& results = schema.returns();
  return results.size() == 1 && results[0].alias_info() && !is_written(results[0]);
}

}  // namespace

// A fallback for the whole back end would lose to composite kernels, some of which call CUDA stubs.
void install_operators() {
  using Key = c10::DispatchKey;
  auto& dense = *new torch::Library(torch::Library::IMPL, "aten", Key::CUDA, __FILE__, __LINE__);
  auto& sparse =
      *new torch::Library(torch::Library::IMPL, "aten", Key::SparseCUDA, __FILE__, __LINE__);
  constexpr std::string_view kPrefix = "aten::";
  for (const c10::OperatorName& each : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(each);
    if (!op || !each.name.starts_with(kPrefix)) continue;
    const std::string name = each.name.substr(kPrefix.size()), overload = c10::toString(each);
    if (op->hasKernelForDispatchKey(Key::SparseCPU)) {
      sparse.impl(overload.c_str(), kernel_for<Key::SparseCPU>(name, !kSparseLoops.contains(name)));
    }
    const bool has_kernel = op->hasKernelForDispatchKey(Key::CPU) || name.starts_with("_foreach_");
    if (has_kernel && !op->hasKernelForDispatchKey(Key::CUDA)) {
      const bool is_for_any_device = is_view(op->schema()) || kForAnyDevice.contains(name);
      dense.impl(overload.c_str(), kernel_for<Key::CPU>(name, is_for_any_device));
    }
  }
}

}  // namespace simulated_card
