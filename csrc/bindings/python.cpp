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

CommHook wrap_comm_hook(const WeakObject& reducer) {
  return [reducer](std::vector<HookBucket> buckets, bool layout_changed) {
    const py::gil_scoped_acquire gil;
    py::list converted;
    for (size_t index = 0; index < buckets.size(); ++index) {
      converted.append(to_grad_bucket(std::move(buckets[index]), index, buckets.size()));
    }
    return reducer.call<std::vector<at::Tensor>>("run_hook", converted, layout_changed);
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
  return make_c10d_transport({communicators.attr("host").cast<GroupPtr>(), connect,
                              abort_signal_of(communicators),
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
  return std::make_shared<Communicator>(communicators.attr("host").cast<GroupPtr>(),
                                        abort_signal_of(communicators),
                                        Communicator::Purpose::point_to_point);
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

void set_python_error(const Error& error) {
  // The text may hold another rank's message, cut in the middle of a character.
  const auto text = py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(error.what(), static_cast<Py_ssize_t>(strlen(error.what())), "replace"));
  const py::object type = py::module_::import("bucketred._errors").attr(class_name(error.kind()));
  PyErr_SetObject(type.ptr(), text.ptr());
}

}  // namespace bucketred
