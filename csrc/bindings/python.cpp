#include "bindings/python.h"

#include <torch/csrc/Exceptions.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/comm.hpp>

#include "comm/aborter.h"
#include "comm/c10d.h"

// From torch/csrc/jit/python/pybind_utils.h, which alone takes half a minute to compile.
namespace torch::jit {
TORCH_PYTHON_API pybind11::object toPyObject(c10::IValue value);
TORCH_PYTHON_API c10::IValue toIValue(pybind11::handle object, const c10::TypePtr& type,
                                      std::optional<int32_t> length);
}  // namespace torch::jit

namespace bucketred {
namespace {

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

// A reference that may be dropped without the GIL, and after the interpreter has gone.
std::shared_ptr<py::object> hold_object(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            if (!Py_IsInitialized()) return;
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

// A GradBucket only refers to the shapes of its gradients, and a hook may keep it.
py::object to_grad_bucket(HookBucket bucket, size_t index, size_t count) {
  struct Held {
    std::vector<std::vector<int64_t>> shapes;
    std::optional<c10d::GradBucket> bucket;
  };
  const auto held = std::make_shared<Held>();
  std::vector<size_t> offsets, lengths;
  for (const at::Tensor& parameter : bucket.parameters) {
    if (bucket.buffer.is_sparse()) break;
    held->shapes.push_back(parameter.sizes().vec());
    offsets.push_back(offsets.empty() ? 0 : offsets.back() + lengths.back());
    lengths.push_back(parameter.numel());
  }
  held->bucket.emplace(index, count, std::move(bucket.buffer), std::move(offsets),
                       std::move(lengths),
                       std::vector<c10::IntArrayRef>(held->shapes.begin(), held->shapes.end()),
                       std::move(bucket.parameters), std::nullopt);
  return py::cast(std::shared_ptr<c10d::GradBucket>(held, &*held->bucket));
}

// Our errors keep their Python class on the way through a future and autograd's engine.
std::exception_ptr for_python(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const py::gil_scoped_acquire gil;
    set_python_error(error);
    python_error persisted;  // Unlike pybind's, it can be raised more than once.
    persisted.persist();
    return std::make_exception_ptr(std::move(persisted));
  } catch (...) {
    return thrown;
  }
}

// Stock's reducer takes no other kind of value from the future of a hook in Python.
c10::IValue as_python_object(const at::Tensor& tensor) {
  const py::gil_scoped_acquire gil;
  return torch::jit::toIValue(py::cast(tensor), c10::PyObjectType::get(), std::nullopt);
}

// Calls a method of an object that is held weakly, or gives None if that has been collected, as it
// may be in the middle of a round. The caller holds the GIL.
class WeakCaller {
 public:
  explicit WeakCaller(const py::object& object) : weak_(hold_object(py::weakref(object))) {}

  template <typename... Args>
  py::object operator()(const char* method, const Args&... args) const {
    const py::object object = (*weak_)();
    return object.is_none() ? object : object.attr(method)(args...);
  }

 private:
  std::shared_ptr<py::object> weak_;
};

std::vector<NamedTensor> to_named_tensors(const py::object& items) {
  std::vector<NamedTensor> named;
  for (const py::handle item : items) {
    auto [name, role, tensor, lazy, sparse] =
        item.cast<std::tuple<std::string, Role, std::optional<at::Tensor>, bool, bool>>();
    named.push_back({std::move(name), role, tensor.value_or(at::Tensor()), lazy, sparse});
  }
  return named;
}

class PythonModule final : public ModuleCallbacks {
 public:
  explicit PythonModule(const py::object& reducer) : call_(reducer) {}

  std::optional<Listing> scan() override {
    const py::gil_scoped_acquire gil;
    const py::object found = call_("scan");
    if (found.is_none()) return std::nullopt;
    return Listing{to_named_tensors(found.attr("entries")),
                   found.attr("communicates").cast<bool>()};
  }

  std::vector<NamedTensor> list_slices() override {
    const py::gil_scoped_acquire gil;
    const py::object found = call_("list_slices");
    return found.is_none() ? std::vector<NamedTensor>() : to_named_tensors(found);
  }

  std::vector<at::Tensor> slice_gradients(const std::vector<std::string>& names) override {
    const py::gil_scoped_acquire gil;
    std::vector<at::Tensor> gradients;
    if (const py::object found = call_("slice_gradients", names); !found.is_none()) {
      for (const py::handle each : found) {
        gradients.push_back(each.is_none() ? at::Tensor() : each.cast<at::Tensor>());
      }
    }
    gradients.resize(names.size());
    return gradients;
  }

  void set_slice_gradients(const std::map<std::string, at::Tensor>& by_name) override {
    const py::gil_scoped_acquire gil;
    call_("set_slice_gradients", by_name);
  }

  void materialize(const std::string& name, const std::vector<int64_t>& shape) override {
    const py::gil_scoped_acquire gil;
    call_("materialize", name, shape);
  }

  void clear_gradients() override {
    const py::gil_scoped_acquire gil;
    call_("clear_gradients");
  }

  void notify(Event event, bool roster_changed, const std::vector<std::string>& warnings) override {
    const py::gil_scoped_acquire gil;
    call_("notify", event, roster_changed, warnings);
  }

 private:
  const WeakCaller call_;
};

class PythonProcess final : public ProcessCallbacks {
 public:
  uint64_t count_foreign_ordered() override {
    return ask<uint64_t>("foreign_collectives") + foreign::count_unnumbered();
  }

  uint64_t count_foreign_any() override {
    return ask<uint64_t>("all_collectives") + foreign::count_unnumbered();
  }

  bool is_capturing() override { return ask<bool>("is_capturing"); }

  InBatch place_in_batch(const std::string& group) override {
    return static_cast<InBatch>(ask<int>("place_in_batch", group));
  }

  std::string why_no_kernels(c10::Device device) override {
    const py::gil_scoped_acquire gil;
    return py::str(py::module_::import("bucketred._build.loader").attr("why_no_kernels")(device));
  }

  void without_gil(c10::function_ref<void()> action) override {
    std::optional<py::gil_scoped_release> release;
    if (PyGILState_Check()) release.emplace();
    action();
  }

  void raise(const Error& error) override {
    const py::gil_scoped_acquire gil;
    set_python_error(error);
    throw py::error_already_set();
  }

 private:
  template <typename Result, typename... Args>
  static Result ask(const char* function, const Args&... args) {
    const py::gil_scoped_acquire gil;
    return py::module_::import("bucketred._comm.foreign")
        .attr(function)(args...)
        .template cast<Result>();
  }
};

// Calls into Python, and lets the reducer recognise a PeerLost from there.
template <typename Action>
auto with_peers(const Action& action) {
  const py::gil_scoped_acquire gil;
  try {
    return action();
  } catch (py::error_already_set& error) {
    if (!error.matches(py::module_::import("bucketred._errors").attr("PeerLost"))) throw;
    throw Error(Error::Kind::peer_lost, py::str(error.value()));
  }
}

class PythonMembership final : public MembershipCallbacks {
 public:
  explicit PythonMembership(const py::object& membership) : held_(hold_object(membership)) {}

  ~PythonMembership() override {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    try {
      const py::error_scope pending;
      held_->attr("close")();
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("bucketred: leaving the group");
    }
  }

  Generation connect() override {
    return with_peers([&]() -> Generation {
      const py::object found = held_->attr("connect")();
      if (found.is_none()) return {make_solo_transport(), std::make_shared<AbortSignal>(), {0}};
      const auto [communicators, memory] =
          found.cast<std::pair<py::object, std::optional<SharedMemory>>>();
      return {wrap_transport(communicators, memory),
              communicators.attr("abort_signal").cast<std::shared_ptr<AbortSignal>>(),
              communicators.attr("mesh").attr("ranks").cast<std::vector<int>>()};
    });
  }

  void hold() override { call_undisturbed("hold"); }

  void commit() override {
    call_undisturbed("commit");
    if (!interruption_) return;
    const auto raise = [](void* pending) {
      std::unique_ptr<py::error_already_set>(static_cast<py::error_already_set*>(pending))
          ->restore();
      return -1;
    };
    if (Py_AddPendingCall(raise, interruption_.get()) == 0) std::ignore = interruption_.release();
  }

  Verdict recover(const std::string& reason, double seconds_waited) override {
    return with_peers([&]() -> Verdict {
      handle_signals();
      const auto [stands, shortage] =
          held_->attr("recover")(reason, seconds_waited).cast<std::pair<bool, std::string>>();
      return {stands, shortage};
    });
  }

 private:
  // A signal that came during backward is handled at Python's next instruction. If its handler
  // raised there, as that of Ctrl-C does, this rank would drop out. So that waits for the commit.
  void handle_signals() {
    if (PyErr_CheckSignals() != 0) interruption_ = std::make_unique<py::error_already_set>();
  }

  void call_undisturbed(const char* method) {
    with_peers([&] {
      handle_signals();
      held_->attr(method)();
    });
  }

  const std::shared_ptr<py::object> held_;
  std::unique_ptr<py::error_already_set> interruption_;
};

const char* class_name(Error::Kind kind) {
  switch (kind) {
    case Error::Kind::mismatch:
    case Error::Kind::out_of_step:
      return "MismatchError";
    case Error::Kind::step_aborted:
      return "StepAborted";
    case Error::Kind::peer_lost:
    case Error::Kind::too_few:
      return "PeerLost";
    default:
      return "Error";
  }
}

}  // namespace

std::unique_ptr<ModuleCallbacks> wrap_module(const py::object& reducer) {
  return std::make_unique<PythonModule>(reducer);
}

CommHook wrap_comm_hook(const py::object& reducer) {
  return [call = WeakCaller(reducer)](std::vector<HookBucket> buckets, bool layout_changed) {
    const py::gil_scoped_acquire gil;
    py::list converted;
    for (size_t index = 0; index < buckets.size(); ++index) {
      converted.append(to_grad_bucket(std::move(buckets[index]), index, buckets.size()));
    }
    const py::object results = call("run_hook", converted, layout_changed);
    return results.is_none() ? std::vector<at::Tensor>() : results.cast<std::vector<at::Tensor>>();
  };
}

MakeShardedGrad wrap_make_grad(const py::object& reducer) {
  return [call = WeakCaller(reducer)](const at::Tensor& parameter, std::shared_ptr<Shard> shard) {
    const py::gil_scoped_acquire gil;
    const py::object made = call("make_sharded_grad", parameter, shard);
    return made.is_none() ? at::Tensor() : made.cast<at::Tensor>();
  };
}

std::unique_ptr<Transport> wrap_transport(const py::object& communicators,
                                          std::optional<SharedMemory> memory) {
  if (memory) return make_shm_transport(std::move(*memory), wrap_transport(communicators));
  const auto connect = [held = hold_object(communicators)](c10::Device device) {
    return with_peers([&] {
      using Parts = std::tuple<GroupPtr, bool, std::shared_ptr<Aborter>>;
      auto [group, ordered, aborter] = held->attr("connect")(device).cast<Parts>();
      return DeviceGroup{std::move(group), ordered, std::move(aborter)};
    });
  };
  return make_c10d_transport(
      {communicators.attr("host").cast<GroupPtr>(), connect,
       communicators.attr("abort_signal").cast<std::shared_ptr<AbortSignal>>(),
       communicators.attr("are_for_transactions").cast<bool>()});
}

Mesh wrap_mesh(const py::object& communicators, const py::object& connect_axis) {
  const auto connect = [held = hold_object(connect_axis)](const Axis& axis, bool shared_memory) {
    return with_peers([&] {
      using Parts = std::pair<py::object, std::optional<SharedMemory>>;
      const auto [made, memory] = (*held)(axis, shared_memory).cast<Parts>();
      return wrap_transport(made, memory);
    });
  };
  return Mesh(wrap_transport(communicators), connect);
}

std::shared_ptr<Communicator> wrap_point_to_point(const py::object& communicators) {
  return std::make_shared<Communicator>(
      communicators.attr("host").cast<GroupPtr>(),
      communicators.attr("abort_signal").cast<std::shared_ptr<AbortSignal>>(),
      Communicator::Purpose::point_to_point);
}

std::unique_ptr<MembershipCallbacks> wrap_membership(const py::object& membership) {
  return std::make_unique<PythonMembership>(membership);
}

ProcessCallbacks& python_process() {
  static auto* process = new PythonProcess;  // Autograd's threads outlive static destructors.
  return *process;
}

std::function<JoinStatus()> wrap_join_sync(const py::object& caller) {
  return [call = WeakCaller(caller)] {
    const py::gil_scoped_acquire gil;
    const py::object join_status = call("before_round");
    return join_status.is_none() ? JoinStatus() : join_status.cast<JoinStatus>();
  };
}

py::object submit_bucket(StockHook& hook, const py::object& bucket, bool is_uncounted) {
  const auto& source = bucket.cast<const c10d::GradBucket&>();
  std::vector<c10::Device> devices;
  if (!source.getBuffer().is_cpu()) devices.push_back(source.getBuffer().device());
  const auto future = c10::make_intrusive<c10::ivalue::Future>(c10::PyObjectType::get(), devices);
  const auto done = [future](const at::Tensor& mean, const std::exception_ptr& error) {
    error ? future->setError(for_python(error)) : future->markCompleted(as_python_object(mean));
  };
  {
    const py::gil_scoped_release release;
    hook.submit({source.getBuffer(), source.getParameters(), source.getIndex(), source.isLast(),
                 is_uncounted},
                done);
  }
  return torch::jit::toPyObject(future);
}

std::vector<std::pair<std::string, std::vector<int>>> to_pairs(std::vector<Answer> answers) {
  std::vector<std::pair<std::string, std::vector<int>>> pairs;
  for (Answer& each : answers) pairs.emplace_back(std::move(each.text), std::move(each.ranks));
  return pairs;
}

void set_python_error(const Error& error) {
  // The text may hold another rank's message, cut in the middle of a character.
  const auto text = py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(error.what(), static_cast<Py_ssize_t>(strlen(error.what())), "replace"));
  const py::object type = py::module_::import("bucketred._errors").attr(class_name(error.kind()));
  PyErr_SetObject(type.ptr(), text.ptr());
}

}  // namespace bucketred
