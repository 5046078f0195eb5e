// What calling a module at stage 3 runs. See [Note: scopes].
#include <c10/util/ScopeExit.h>

#include "autograd/compat.h"
#include "bindings/python.h"
#include "shard/ordered_gather.h"
#include "shard/scope.h"

namespace bucketred {
namespace {

// A unit, and where modules hold its parameters. It refers to all of them weakly, since C++ would
// hide a cycle from the garbage collector. The GIL guards it.
class HeldUnit {
 public:
  // A module, its key for a parameter, that parameter, and the sharded tensors of that.
  using Place = std::tuple<py::object, py::str, py::object, std::vector<at::Tensor>>;

  // `table` is the attribute in which a module has its parameters.
  HeldUnit(const std::vector<Place>& places, py::str table, bool is_wrapped)
      : table_(std::move(table)), is_wrapped_(is_wrapped) {
    for (const auto& [module, key, parameter, tensors] : places) {
      Slot& slot = slots_.emplace_back(py::weakref(module), key, py::weakref(parameter));
      for (const at::Tensor& tensor : tensors) slot.tensors.emplace_back(tensor.getIntrusivePtr());
    }
    open_scopes_in_backward(is_wrapped);
  }

  // Adds what the modules hold now. That may be a cast, or in `functional_call` any other tensor.
  void add_to(ModuleCall& call) const {
    if (call.has_unit(id_)) return;
    call.units.push_back(id_);
    call.is_wrapped |= is_wrapped_;
    for (const Slot& slot : slots_) {
      const py::object module = slot.module(), parameter = slot.parameter();
      if (module.is_none()) continue;
      const py::object table = module.attr(table_);
      PyObject* held = parameter.ptr();  // TorchScript's table is no dict, and does not change.
      if (PyDict_Check(table.ptr())) held = PyDict_GetItem(table.ptr(), slot.key.ptr());
      if (held == parameter.ptr() && !parameter.is_none()) {
        call.tensors.append(slot.tensors.begin(), slot.tensors.end());
      } else if (py::detail::make_caster<at::Tensor> other; held && other.load(held, false)) {
        const at::Tensor& tensor = other;
        if (sharded_storage(tensor)) call.tensors.emplace_back(tensor.getIntrusivePtr());
      }
    }
  }

 private:
  struct Slot {
    py::weakref module;
    py::str key;
    py::weakref parameter;
    std::vector<WeakTensor> tensors = {};
  };

  static inline uint64_t count_ = 0;

  const uint64_t id_ = count_++;
  const py::str table_;
  const bool is_wrapped_;
  std::vector<Slot> slots_;
};

using HeldUnits = std::vector<std::shared_ptr<HeldUnit>>;

struct PyModuleCall {
  std::shared_ptr<const ModuleCall> call;
};

// Tells an ordered group's scheduler of each outermost forward. See [Note: negotiated order]. The
// GIL guards it.
struct OrderedForwards {
  std::shared_ptr<Group> group;
  bool is_open = false;
};

py::object call_and_close(Scope& scope, const py::object& action, const py::args& args,
                          const py::kwargs& kwargs) {
  PyObject* result = PyObject_Call(action.ptr(), args.ptr(), kwargs.ptr());
  if (!result) throw py::error_already_set();
  const auto owned = py::reinterpret_steal<py::object>(result);
  scope.close();
  return owned;
}

// It has no Python frame, which the compiler would try to trace. The GIL guards it.
class ScopedModule {
 public:
  struct Compiling {
    bool is_certain;
    py::object is_watched;   // None, or whether the compiler will take its forward's frame.
    py::object if_compiled;  // None, or a test for a forward that was assigned to the module.
  };

  ScopedModule(HeldUnits own, HeldUnits all, std::shared_ptr<OrderedForwards> forwards,
               Compiling compiling, py::object plain_call_of)
      : own_(std::move(own)),
        all_(std::move(all)),
        forwards_(std::move(forwards)),
        compiling_(std::move(compiling)),
        plain_call_of_(std::move(plain_call_of)) {}

  // `attributes` are the module's. They come with each call, for the garbage collector to see.
  py::object call(py::object action, const py::dict& attributes, const py::args& args,
                  const py::kwargs& kwargs) {
    if (const py::object other = calling_copy(attributes)) action = plain_call_of_(other);
    const auto run = [&] {
      Scope scope(Scope::Kind::forward);
      enter(scope, is_compiled(attributes) ? all_ : own_);
      return call_and_close(scope, action, args, kwargs);
    };
    if (!forwards_ || forwards_->is_open || autograd::Task::current()) return run();
    forwards_->is_open = true;
    const auto closed = c10::make_scope_exit([&] { forwards_->is_open = false; });
    if (!needs_peers()) return run();
    tell(&OrderedScheduler::begin_forward);
    py::object result;
    try {
      result = run();
    } catch (const py::error_already_set& error) {
      if (error.matches(PyExc_Exception)) end_after_error();
      throw;
    } catch (const std::exception&) {
      end_after_error();
      throw;
    }
    tell(&OrderedScheduler::end_forward);
    return result;
  }

 private:
  // A module that was made from another's `__dict__`, as DataParallel's replicas are, has the
  // original's call. Only the frame of its `__call__` says which module that is for.
  py::object calling_copy(const py::dict& attributes) const {
    PyObject* locals = PyEval_GetLocals();
    if (!locals) throw py::error_already_set();
    PyObject* self = PyDict_Check(locals) ? PyDict_GetItem(locals, self_.ptr()) : nullptr;
    const bool is_copy = self && !py::getattr(self, dict_, attributes).is(attributes);
    return is_copy ? py::reinterpret_borrow<py::object>(self) : py::object();
  }

  bool is_compiled(const py::dict& attributes) const {
    const auto& [is_certain, is_watched, if_compiled] = compiling_;
    if (is_certain || (!is_watched.is_none() && py::bool_(is_watched()))) return true;
    PyObject* forward = PyDict_GetItem(attributes.ptr(), forward_.ptr());
    return forward && !if_compiled.is_none() && !if_compiled(py::handle(forward)).is_none();
  }

  void enter(Scope& scope, const HeldUnits& units) {
    if (units.empty()) return;
    ModuleCall call(Scope::current_call());
    for (const auto& unit : units) unit->add_to(call);
    if (call.tensors.empty()) return;
    if (!last_call_ || *last_call_ != call) last_call_ = std::make_shared<ModuleCall>(call);
    scope.enter(last_call_);
  }

  // Inside `gathered()`, a forward needs no other rank.
  bool needs_peers() const {
    return std::ranges::any_of(all_, [](const auto& unit) {
      ModuleCall call(nullptr);
      unit->add_to(call);
      return std::ranges::any_of(call.tensors, [](const WeakTensor& weak) {
        return sharded_storage(at::Tensor(weak.lock())) != nullptr;
      });
    });
  }

  void tell(void (OrderedScheduler::*event)()) const {
    const py::gil_scoped_release release;
    with_ordered_scheduler(*forwards_->group, std::mem_fn(event));
  }

  void end_after_error() const {
    try {
      tell(&OrderedScheduler::end_forward);
    } catch (const std::exception&) {
      // The first error says more.
    }
  }

  const HeldUnits own_, all_;
  const std::shared_ptr<OrderedForwards> forwards_;
  const Compiling compiling_;
  const py::object plain_call_of_;
  const py::str self_ = "self", dict_ = "__dict__", forward_ = "forward";
  std::shared_ptr<const ModuleCall> last_call_;  // Shared by all that are like it.
};

}  // namespace

void bind_scopes(py::module_& module) {
  py::class_<HeldUnit, std::shared_ptr<HeldUnit>>(module, "HeldUnit")
      .def(py::init<const std::vector<HeldUnit::Place>&, py::str, bool>());
  py::class_<OrderedForwards, std::shared_ptr<OrderedForwards>>(module, "OrderedForwards")
      .def(py::init<std::shared_ptr<Group>>());
  py::class_<ScopedModule::Compiling>(module, "Compiling")
      .def(py::init<bool, py::object, py::object>());
  py::class_<ScopedModule>(module, "ScopedModule")
      .def(py::init<HeldUnits, HeldUnits, std::shared_ptr<OrderedForwards>, ScopedModule::Compiling,
                    py::object>())
      .def("call", &ScopedModule::call);

  py::class_<PyModuleCall>(module, "ModuleCall")
      .def("resume", [](const PyModuleCall& self, const py::object& action, const py::args& args,
                        const py::kwargs& kwargs) {
        Scope scope(Scope::Kind::forward);
        resume_in_backward(scope, self.call);
        return call_and_close(scope, action, args, kwargs);
      });
  module.def("current_call", [] { return PyModuleCall{Scope::current_call()}; });
  module.def("pin_for_now", &pin_for_now);
  module.def("refresh_scopes", &Scope::refresh_all);
}

}  // namespace bucketred
