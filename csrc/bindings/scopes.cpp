// Stage 3's modules and tensors, where they meet Python.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/Exceptions.h>

#include "autograd/compat.h"
#include "bindings/python.h"
#include "shard/interpreter.h"
#include "shard/ordered_gather.h"
#include "shard/scope.h"

namespace bucketred {
namespace {

// `module` is bucketred._shard.unshard.sharded_param.
class PythonInterpreter final : public Interpreter {
 public:
  explicit PythonInterpreter(py::object module) : module_(std::move(module)) {}

  void with_gil(c10::function_ref<void()> action) override {
    const py::gil_scoped_acquire gil;
    action();
  }

  void without_gil(c10::function_ref<void()> action) override {
    std::optional<py::gil_scoped_release> release;
    if (PyGILState_Check()) release.emplace();
    action();
  }

  [[noreturn]] void raise(const Error& error) override {
    const py::gil_scoped_acquire gil;
    set_python_error(error);
    throw_for_torch();
  }

  void refuse_write(const at::Tensor& sharded, const std::string& how) override {
    call("refuse_write", sharded, how);
  }

  void copy(const at::Tensor& sharded, const at::Tensor& source) override {
    call("copy_into", sharded, source);
  }

  void refuse_if_capturing(const at::Tensor& sharded) override {
    call("refuse_if_capturing", sharded);
  }

  void give_view_its_class(const at::Tensor& view) override {
    const py::gil_scoped_acquire gil;
    if (py::type::handle_of(py::cast(view)).is(tensor_class_)) make_sharded(view, view_class_);
  }

  std::any make_ordinary(const at::Tensor& sharded) override {
    if (!sharded.key_set().has(c10::DispatchKey::Python)) return {};
    const py::object object = py::cast(sharded), before = py::type::of(object);
    object.attr(class_name_) = before.attr(plain_class_name_);
    autograd::set_dispatching(sharded, false);
    return before;
  }

  void make_sharded(const at::Tensor& tensor, const std::any& its_class) override {
    py::cast(tensor).attr(class_name_) = std::any_cast<const py::object&>(its_class);
    autograd::set_dispatching(tensor, true);
  }

  bool restore(const at::Tensor& tensor, const at::Tensor& data) override {
    return call("restore", tensor, data);
  }

 private:
  // Autograd's engine knows this exception, and can read its message without the GIL.
  [[noreturn]] static void throw_for_torch() {
    python_error error;
    error.persist();
    throw error;
  }

  bool call(const char* name, const auto&... args) {
    const py::gil_scoped_acquire gil;
    try {
      return py::bool_(module_.attr(name)(args...));
    } catch (py::error_already_set& error) {
      error.restore();
      throw_for_torch();
    }
  }

  const py::object module_;
  const py::object tensor_class_ = py::module_::import("torch").attr("Tensor");
  const std::any view_class_ = py::object(module_.attr("ShardedTensor"));
  const py::str class_name_ = "__class__", plain_class_name_ = "_plain_class";
};

struct PyUnitTensors {
  std::shared_ptr<const UnitTensors> tensors;
};

struct PyModuleCall {
  std::shared_ptr<const ModuleCall> call;
};

// Tells an ordered group's scheduler of each outermost forward. See [Note: negotiated order]. The
// GIL guards it.
struct OrderedForwards {
  std::shared_ptr<Group> group;
  bool is_open = false;
};

// What a module's forward pins. It has no Python frame, which the compiler would try to trace.
class ScopedModule {
 public:
  ScopedModule(const std::vector<PyUnitTensors>& own, const std::vector<PyUnitTensors>& all,
               std::shared_ptr<OrderedForwards> forwards, bool is_compiled, py::object is_watched,
               py::object if_compiled)
      : forwards_(std::move(forwards)),
        is_compiled_(is_compiled),
        is_watched_(std::move(is_watched)),
        if_compiled_(std::move(if_compiled)) {
    for (const PyUnitTensors& unit : own) own_.units.push_back(unit.tensors);
    for (const PyUnitTensors& unit : all) all_.units.push_back(unit.tensors);
  }

  // `attributes` are the module's. It comes with each call, so that the garbage collector sees it.
  py::object call(const py::object& action, const py::dict& attributes, const py::args& args,
                  const py::kwargs& kwargs) {
    const auto run = [&] { return run_in_scope(is_compiled(attributes), action, args, kwargs); };
    if (!forwards_ || forwards_->is_open || autograd::Task::current()) {
      return run();
    }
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
  struct Pinned {
    ModuleUnits units;
    std::shared_ptr<const ModuleCall> last_call;
  };

  bool is_compiled(const py::dict& attributes) const {
    if (is_compiled_ || (!is_watched_.is_none() && py::bool_(is_watched_()))) return true;
    if (if_compiled_.is_none() || !attributes.contains(forward_)) return false;
    return !if_compiled_(attributes[forward_]).is_none();
  }

  py::object run_in_scope(bool is_compiled, const py::object& action, const py::args& args,
                          const py::kwargs& kwargs) {
    Scope scope(is_compiled ? Scope::Kind::compiled_forward : Scope::Kind::forward);
    Pinned& pinned = is_compiled ? all_ : own_;
    scope.enter(pinned.units, pinned.last_call);
    PyObject* result = PyObject_Call(action.ptr(), args.ptr(), kwargs.ptr());
    if (!result) throw py::error_already_set();
    const auto owned = py::reinterpret_steal<py::object>(result);
    scope.close();
    return owned;
  }

  // Inside `gathered()`, a forward needs no other rank.
  bool needs_peers() const {
    return std::ranges::any_of(all_.units, [](const auto& unit) {
      return std::ranges::any_of(unit->tensors, [](const WeakTensor& weak) {
        return !!sharded_storage(at::Tensor(weak.lock()));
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

  Pinned own_, all_;
  std::shared_ptr<OrderedForwards> forwards_;
  bool is_compiled_;
  py::object is_watched_;   // None, or whether the compiler will take its forward's frame.
  py::object if_compiled_;  // None, or a test for a forward that was assigned to the module.
  py::str forward_ = "forward";
};

}  // namespace

void bind_scopes(py::module_& module) {
  module.def("set_sharded_classes", [](py::object classes) {
    Interpreter::instance = new PythonInterpreter(std::move(classes));
  });
  py::class_<PyUnitTensors>(module, "UnitTensors")
      .def(py::init([](const std::vector<at::Tensor>& tensors, bool is_wrapped) {
        UnitTensors unit{{}, is_wrapped};
        for (const at::Tensor& tensor : tensors)
          unit.tensors.emplace_back(tensor.getIntrusivePtr());
        open_scopes_in_backward(unit);
        return PyUnitTensors{std::make_shared<UnitTensors>(std::move(unit))};
      }));
  py::class_<OrderedForwards, std::shared_ptr<OrderedForwards>>(module, "OrderedForwards")
      .def(py::init<std::shared_ptr<Group>>());
  py::class_<ScopedModule>(module, "ScopedModule")
      .def(py::init<const std::vector<PyUnitTensors>&, const std::vector<PyUnitTensors>&,
                    std::shared_ptr<OrderedForwards>, bool, py::object, py::object>())
      .def("call", &ScopedModule::call);

  py::class_<PyModuleCall>(module, "ModuleCall")
      .def("resume", [](const PyModuleCall& self, const py::object& action, const py::args& args,
                        const py::kwargs& kwargs) {
        Scope scope(Scope::Kind::custom_node);
        scope.resume(self.call);
        return action(*args, **kwargs);
      });
  module.def("current_call", [] { return PyModuleCall{Scope::current_call()}; });
  module.def("keep_in_scope", &Scope::keep);
  module.def("set_stand_in", [](const at::Tensor& sharded, const at::Tensor& cast) {
    sharded_storage(sharded)->stand_in = WeakTensor(cast.getIntrusivePtr());
  });
}

}  // namespace bucketred
