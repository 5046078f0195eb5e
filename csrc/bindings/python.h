// What the files of the bindings share.
#pragma once

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include "comm/communicator.h"
#include "comm/shm.h"
#include "diagnostics/recorder.h"
#include "replicate/hook_buckets.h"
#include "replicate/stock_hook.h"
#include "shard/shard_engine.h"

// Python gets an Answer as a tuple.
template <>
struct pybind11::detail::type_caster<bucketred::Answer> {
  static constexpr auto name = const_name("tuple[str, list[int]]");
  static handle cast(const bucketred::Answer& answer, return_value_policy, handle) {
    return pybind11::make_tuple(answer.text, answer.ranks).release();
  }
};

namespace bucketred {

namespace py = pybind11;
using namespace py::literals;

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// `scope` is a module or a class.
void def_without_gil(auto& scope, const char* name, auto function) {
  scope.def(name, function, WithoutGil());
}

// Binds `Enum` as `name`. The values that follow have the same names in Python.
#define BIND_ENUM(module, name, Enum, ...)                                                        \
  do {                                                                                            \
    using enum Enum;                                                                              \
    const py::list names = py::str(#__VA_ARGS__).attr("split")(", ");                             \
    py::enum_<Enum> bound(module, name);                                                          \
    size_t at = 0;                                                                                \
    for (Enum each : {__VA_ARGS__}) bound.value(std::string(py::str(names[at++])).c_str(), each); \
  } while (false)

// A reference that may be dropped without the GIL, and after the interpreter has gone.
inline std::shared_ptr<py::object> hold_object(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            if (!Py_IsInitialized()) return;
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

// A strong reference from C++ to a wrapper's Python object would hide any cycle through the user's
// module from the garbage collector. Any thread may use this one.
class WeakObject {
 public:
  explicit WeakObject(const py::object& object) : weak_(hold_object(py::weakref(object))) {}

  // Calls a method under the GIL. The result is empty if that returns None, or if the object has
  // been collected, as it may be in the middle of a round.
  template <typename Result = void>
  Result call(const char* method, const auto&... args) const {
    const py::gil_scoped_acquire gil;
    const py::object object = (*weak_)();
    const py::object result = object.is_none() ? object : object.attr(method)(args...);
    return result.is_none() ? Result() : result.cast<Result>();
  }

 private:
  std::shared_ptr<py::object> weak_;
};

// Calls into Python, and lets the reducer recognise a PeerLost from there.
auto with_peers(const auto& action) {
  const py::gil_scoped_acquire gil;
  try {
    return action();
  } catch (py::error_already_set& error) {
    if (!error.matches(py::module_::import("bucketred._errors").attr("PeerLost"))) throw;
    throw Error(Error::Kind::peer_lost, py::str(error.value()));
  }
}

// `communicators` is a bucketred._comm.communicators.Communicators.
std::unique_ptr<Transport> wrap_transport(const py::object& communicators,
                                          std::optional<SharedMemory> memory = std::nullopt);
Mesh wrap_mesh(const py::object& communicators, const py::object& connect_axis);
std::shared_ptr<Communicator> wrap_point_to_point(const py::object& communicators);
inline auto abort_signal_of(const py::object& communicators) {
  return communicators.attr("abort_signal").cast<std::shared_ptr<AbortSignal>>();
}

CommHook wrap_comm_hook(const WeakObject& reducer);

// Hands a torch.distributed.GradBucket to the hook, and returns a torch.Future of its mean.
py::object submit_bucket(StockHook& hook, const py::object& bucket, bool is_uncounted);

// Plain data: see docs/insight.md.
py::dict stats_of(Group& group, WrapperId id, bool detail);

// Sets the Python exception of the error's kind.
void set_python_error(const Error& error);

void bind_group(py::module_& module);
void bind_transport(py::module_& module);
void bind_kernels(py::module_& module);
void bind_monitor(py::module_& module);
void bind_unshard_cache(py::module_& module);
void bind_interpreter(py::module_& module);
void bind_scopes(py::module_& module);

}  // namespace bucketred
