// Python objects behind the reducer's interfaces. Any thread may call these: they take the GIL.
#pragma once

#include "bindings/python.h"

namespace bucketred {

class PythonModule final : public ModuleCallbacks {
 public:
  explicit PythonModule(WeakObject reducer) : reducer_(std::move(reducer)) {}

  std::optional<Listing> scan() override {
    const py::gil_scoped_acquire gil;
    const auto found = reducer_.call<py::object>("scan");
    if (!found) return std::nullopt;
    return Listing{to_named_tensors(found.attr("entries").cast<Entries>()),
                   found.attr("communicates").cast<bool>()};
  }

  std::vector<NamedTensor> list_slices() override {
    return to_named_tensors(reducer_.call<Entries>("list_slices"));
  }

  std::vector<at::Tensor> slice_gradients(const std::vector<std::string>& names) override {
    auto found = reducer_.call<std::vector<std::optional<at::Tensor>>>("slice_gradients", names);
    found.resize(names.size());
    std::vector<at::Tensor> gradients;
    for (const auto& each : found) gradients.push_back(each.value_or(at::Tensor()));
    return gradients;
  }

  void set_slice_gradients(const std::map<std::string, at::Tensor>& by_name) override {
    reducer_.call("set_slice_gradients", by_name);
  }

  void materialize(const std::string& name, const std::vector<int64_t>& shape) override {
    reducer_.call("materialize", name, shape);
  }

  void clear_gradients() override { reducer_.call("clear_gradients"); }

  void notify(Event event, bool roster_changed, const std::vector<std::string>& warnings) override {
    reducer_.call("notify", event, roster_changed, warnings);
  }

 private:
  using Entries =
      std::vector<std::tuple<std::string, Role, std::optional<at::Tensor>, bool, bool, bool>>;

  static std::vector<NamedTensor> to_named_tensors(Entries entries) {
    std::vector<NamedTensor> named;
    for (auto& [name, role, tensor, lazy, sparse, is_wrapper] : entries) {
      named.push_back(
          {std::move(name), role, tensor.value_or(at::Tensor()), lazy, sparse, is_wrapper});
    }
    return named;
  }

  const WeakObject reducer_;
};

class PythonProcess final : public ProcessCallbacks {
 public:
  static PythonProcess& instance() {
    static auto* process = new PythonProcess;  // Autograd's threads outlive static destructors.
    return *process;
  }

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

  std::exception_ptr take_exception() override {
    const py::gil_scoped_acquire gil;
    if (!PyErr_Occurred()) return std::current_exception();
    return std::make_exception_ptr(py::error_already_set());
  }

 private:
  template <typename Result>
  static Result ask(const char* function, const auto&... args) {
    const py::gil_scoped_acquire gil;
    return py::cast<Result>(py::module_::import("bucketred._comm.foreign").attr(function)(args...));
  }
};

// For a bucketred._elastic.membership.ElasticMembership, which it closes when it goes.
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
      return {wrap_transport(communicators, memory), abort_signal_of(communicators),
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

}  // namespace bucketred
