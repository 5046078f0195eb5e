#include "bindings/python.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "transport/c10d.h"

namespace bucketred {
namespace {

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

// A reference that may be dropped without the GIL, and after the interpreter has gone.
std::shared_ptr<py::object> hold(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            if (!Py_IsInitialized()) return;
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

class PythonOwner final : public Owner {
 public:
  explicit PythonOwner(const py::object& owner) : weak_(hold(py::weakref(owner))) {}

  std::optional<Listing> scan() override {
    const py::gil_scoped_acquire gil;
    const py::object found = call("scan");
    if (found.is_none()) return std::nullopt;
    Listing listing{{}, found.attr("communicates").cast<bool>()};
    for (const py::handle item : found.attr("entries")) {
      auto [name, role, tensor, lazy, sparse] =
          item.cast<std::tuple<std::string, Role, std::optional<at::Tensor>, bool, bool>>();
      listing.entries.push_back(
          {std::move(name), role, tensor.value_or(at::Tensor()), lazy, sparse});
    }
    return listing;
  }

  void materialize(const std::string& name, const std::vector<int64_t>& shape) override {
    const py::gil_scoped_acquire gil;
    call("materialize", name, shape);
  }

  void clear_gradients() override {
    const py::gil_scoped_acquire gil;
    call("clear_gradients");
  }

  void finish_round(bool roster_changed, const std::vector<std::string>& warnings) override {
    const py::gil_scoped_acquire gil;
    call("finish_round", roster_changed, warnings);
  }

 private:
  // The wrapper may have been collected in the middle of a round.
  template <typename... Args>
  py::object call(const char* method, const Args&... args) const {
    const py::object owner = (*weak_)();
    return owner.is_none() ? owner : owner.attr(method)(args...);
  }

  std::shared_ptr<py::object> weak_;
};

class PythonProcess final : public Process {
 public:
  uint64_t foreign_collectives() override { return ask<uint64_t>("foreign_collectives"); }
  bool is_capturing() override { return ask<bool>("is_capturing"); }

  void raise(const Error& error) override {
    const py::gil_scoped_acquire gil;
    set_python_error(error);
    throw py::error_already_set();
  }

 private:
  template <typename Result>
  static Result ask(const char* function) {
    const py::gil_scoped_acquire gil;
    return py::module_::import("bucketred._communicators").attr(function)().cast<Result>();
  }
};

const char* class_name(Error::Kind kind) {
  switch (kind) {
    case Error::Kind::mismatch:
      return "MismatchError";
    case Error::Kind::step_aborted:
      return "StepAborted";
    case Error::Kind::peer_lost:
      return "PeerLost";
    default:
      return "Error";
  }
}

}  // namespace

std::unique_ptr<Owner> wrap_owner(const py::object& owner) {
  return std::make_unique<PythonOwner>(owner);
}

std::unique_ptr<Transport> wrap_transport(const py::object& communicators) {
  return make_c10d_transport(communicators.attr("host").cast<GroupPtr>(),
                             [held = hold(communicators)](c10::Device device) {
                               const py::gil_scoped_acquire gil;
                               auto [group, ordered] =
                                   held->attr("connect")(device).cast<std::pair<GroupPtr, bool>>();
                               return Communicator{std::move(group), ordered};
                             });
}

std::unique_ptr<Process> wrap_process() { return std::make_unique<PythonProcess>(); }

void set_python_error(const Error& error) {
  // The text may hold another rank's message, cut in the middle of a character.
  const auto text = py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(error.what(), static_cast<Py_ssize_t>(strlen(error.what())), "replace"));
  const py::object type = py::module_::import("bucketred._errors").attr(class_name(error.kind()));
  PyErr_SetObject(type.ptr(), text.ptr());
}

}  // namespace bucketred
