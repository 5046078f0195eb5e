// What sharded tensors need of Python.
#include "shard/interpreter.h"

#include <torch/csrc/Exceptions.h>

#include "autograd/compat.h"
#include "bindings/python.h"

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

}  // namespace

void bind_interpreter(py::module_& module) {
  module.def("set_sharded_classes", [](py::object classes) {
    Interpreter::instance = new PythonInterpreter(std::move(classes));
  });
}

}  // namespace bucketred
