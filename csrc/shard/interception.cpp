#include "shard/interception.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "autograd/compat.h"
#include "shard/interpreter.h"
#include "shard/scope.h"

namespace bucketred {
namespace {

using c10::DispatchKey;
using Names = std::initializer_list<std::string_view>;

bool is_among(std::string_view name, Names names) { return std::ranges::count(names, name) > 0; }

void for_each_tensor(const c10::IValue& value, const auto& action) {
  if (value.isTensor()) return action(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& each : value.toListRef()) for_each_tensor(each, action);
}

c10::IValue map_sharded(const c10::IValue& value, const auto& function) {
  if (value.isTensor() && sharded_storage(value.toTensor())) return function(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_sharded(list.get(i), function));
  return list;
}

bool has_python_class(const at::Tensor& tensor) {
  return tensor.defined() && tensor.key_set().has(DispatchKey::Python);
}

// One call of an operation that has a sharded argument. Only its own thread uses it.
class Operation {
 public:
  Operation(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack& stack)
      : handle_(handle), schema_(handle.schema()), keys_(keys), stack_(stack) {
    const std::string_view full = schema_.name();
    space_ = full.substr(0, full.find(':'));
    name_ = full.substr(space_.size() + 2);
    is_composite_ = is_aten() && handle.hasKernelForDispatchKey(kComposite);
    // Only an operation that autocast handles has its key. Its kernel casts with `to`. The
    // backward of another library's may take the address of such a cast, so that stays whole.
    if (outer_ && is_aten() && name_ == "to") autocasting_ = outer_->autocasting_;
    if (is_aten() && keys.has_any(c10::autocast_dispatch_keyset)) autocasting_ = this;
    innermost_ = this;
  }

  ~Operation() { innermost_ = outer_; }

  void run() {
    if (is_aten() && name_ == "copy_" && copies_to_slices()) return;
    find_arguments();
    if (keeps_arguments() && !is_written_) return run_on_gathered();
    for (const auto& [tensor, is_aliased] : sharded_) {
      if (is_aliased || !reads_values() || (is_for_python_ && has_python_class(tensor))) continue;
      refuse_capture_of(tensor);
      pins_.emplace_back(tensor);
    }
    redispatch();
    if (is_aten() && name_ == "_to_copy" && outer_ && outer_->autocasting_) {
      shard_cast(stack_.back().toTensor());
    }
    for (const c10::IValue& result : torch::jit::last(stack_, schema_.returns().size())) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        if (outer_ || has_python_class(tensor) || !sharded_storage(tensor)) return;
        Scope::add_view(tensor, std::ranges::any_of(sharded_, has_python_class, &Argument::tensor));
      });
    }
  }

 private:
  static constexpr DispatchKey kComposite = DispatchKey::CompositeImplicitAutograd;

  struct Argument {
    at::Tensor tensor;
    bool is_aliased;  // By a result, as in a view.
  };

  bool is_aten() const { return space_ == "aten"; }

  // A copy to all of a parameter writes its slices, in its module as outside it.
  bool copies_to_slices() {
    const auto arguments = torch::jit::last(stack_, 3);
    const at::Tensor target = arguments[0].toTensor(), source = arguments[1].toTensor();
    if (!sharded_storage(target) || has_python_class(target)) return false;
    if (c10::GradMode::is_enabled() && (target.requires_grad() || source.requires_grad())) {
      return false;
    }
    {
      const c10::impl::ExcludeDispatchKeyGuard as_in_python(c10::autocast_dispatch_keyset);
      const c10::NoGradGuard no_grad;
      Interpreter::instance->copy(target, source);
    }
    if (!target.is_inference()) target.unsafeGetTensorImpl()->bump_version();
    torch::jit::drop(stack_, 2);
    return true;
  }

  void find_arguments() {
    const auto& formals = schema_.arguments();
    const auto values = torch::jit::last(stack_, formals.size());
    is_for_python_ = c10::impl::TorchDispatchModeTLS::any_modes_set();
    for (size_t i = 0; i < formals.size(); ++i) {
      const c10::AliasInfo* alias = formals[i].alias_info();
      // The schemas of c10d's collectives do not mark their outputs.
      const bool is_output = space_ == "c10d" ? i == 0 && name_.ends_with('_')
                                              : alias && alias->isWrite() && !is_composite_;
      for_each_tensor(values[i], [&](const at::Tensor& tensor) {
        if (!sharded_storage(tensor)) {
          is_for_python_ |= has_python_class(tensor);
          return;
        }
        sharded_.push_back({tensor, alias != nullptr});
        if (!is_output || (is_aten() && name_ == "record_stream")) return;
        is_written_ = true;
        const Names views = {"t_",         "transpose_",  "squeeze_",
                             "unsqueeze_", "as_strided_", "detach_"};
        if (has_python_class(tensor)) {
          is_for_python_ = true;
        } else if (!is_aten() || !is_among(name_, views)) {
          Interpreter::instance->refuse_write(tensor, std::string(name_));
        }
        if (is_among(name_, views)) ++sharded_storage(tensor)->views_changed;
      });
    }
    is_for_python_ &= keys_.has(DispatchKey::Python);
  }

  // A composite reads through its parts, unless Python gets it whole, as under inference mode.
  bool reads_values() const {
    if (!is_aten()) return true;
    if (is_composite_ && !(is_for_python_ && c10::InferenceMode::is_enabled())) return false;
    return !name_.ends_with("_like") && !name_.starts_with("new_") &&
           !is_among(name_, {"is_same_size", "is_set_to", "_has_same_storage_numel",
                             "_has_compatible_shallow_copy_type"});
  }

  bool makes_sparse_tensor() const {
    return is_aten() && name_.find("sparse_") <= 1 && name_.find("_tensor") != name_.npos;
  }

  // Whether it uses an argument's memory after it has returned, with no word of that in its schema.
  bool keeps_arguments() const {
    return space_ == "c10d" || makes_sparse_tensor() ||
           (is_aten() && is_among(name_, {"set_", "record_stream"}));
  }

  void run_on_gathered() {
    if (sharded_.empty()) return redispatch();
    for (size_t i = stack_.size() - schema_.arguments().size(); i < stack_.size(); ++i) {
      stack_[i] = map_sharded(stack_[i], [&](const at::Tensor& tensor) {
        if (makes_sparse_tensor()) return tensor.clone();  // Autograd follows that.
        // A gather records the stream that it is for.
        const bool is_idle = name_ == "record_stream" && !Pin::is_pinned(tensor);
        return is_idle ? tensor.new_empty({0}) : gather(tensor);
      });
    }
    handle_.callBoxed(stack_);
  }

  void redispatch() {
    c10::DispatchKeySet keys = keys_ & c10::DispatchKeySet(keys_.FULL_AFTER, kShardedKey);
    if (!is_for_python_) keys = keys.remove(DispatchKey::Python);
    c10::DispatchKeySet skipped;
    if (is_aten() && !is_composite_ && !autocasting_ && !is_for_python_) {
      // The parts of a view need not come here, nor go to Python, as `detach` would. Nor need those
      // of a kernel whose arguments are all pinned, unless Python would then get them, as it may
      // when another thread's scope ends.
      const bool is_ordinary = !keys_.has(DispatchKey::Python) && Scope::is_open();
      if (is_ordinary && pins_.size() == sharded_.size()) skipped = skipped.add(kShardedKey);
      if (std::ranges::all_of(sharded_, &Argument::is_aliased)) {
        skipped = c10::python_ks.add(kShardedKey);
      }
    }
    const c10::impl::ExcludeDispatchKeyGuard guard(skipped);
    handle_.redispatchBoxed(keys, &stack_);
  }

  // The cast keeps its memory only for the operation that it was made for.
  void shard_cast(const at::Tensor& cast) {
    if (sharded_.empty() || has_python_class(cast)) return;
    const at::Tensor& origin = sharded_.front().tensor;
    if (!origin.is_non_overlapping_and_dense() || cast.strides() != origin.strides()) return;
    if (cast.device() != origin.device() || cast.storage().use_count() > 1) return;
    const c10::impl::ExcludeDispatchKeyGuard unseen_by_modes(c10::python_ks);
    const at::Tensor sharded = make_sharded_cast(origin, cast.scalar_type());
    outer_->autocasting_->pins_.emplace_back(
        sharded, GatheredValues(cast.variable_data(), sharded_storage(sharded)->version()));
    cast.unsafeGetTensorImpl()->shallow_copy_from(sharded.getIntrusivePtr());
  }

  static inline thread_local Operation* innermost_ = nullptr;

  const c10::OperatorHandle& handle_;
  const c10::FunctionSchema& schema_;
  const c10::DispatchKeySet keys_;
  torch::jit::Stack& stack_;
  Operation* const outer_ = innermost_;
  Operation* autocasting_ =
      nullptr;  // The operation for which autocast makes any cast inside this one.
  std::string_view space_, name_;
  bool is_composite_, is_for_python_ = false, is_written_ = false;
  c10::SmallVector<Argument, 4> sharded_;
  c10::SmallVector<Pin, 4> pins_;
};

void intercept(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
               torch::jit::Stack* stack) {
  try {
    Operation(handle, keys, *stack).run();
  } catch (const Error& error) {
    Interpreter::instance->raise(error);
  }
}

}  // namespace

void intercept_sharded_tensors() {
  // Never destroyed: a sharded tensor may outlive static destructors.
  [[maybe_unused]] static const auto* registration =
      new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerFallback(
          kShardedKey, c10::KernelFunction::makeFromBoxedFunction<&intercept>(), "bucketred"));
}

}  // namespace bucketred
