#include <pybind11/chrono.h>
#include <signal.h>

#include "bindings/python.h"
#include "comm/communicator.h"
#include "monitor/interrupts.h"
#include "monitor/mailbox.h"
#include "monitor/peer_monitor.h"
#include "monitor/wait.h"

namespace bucketred {
namespace {

// For a wait that is written in Python.
struct WaitContext {
  std::shared_ptr<AbortSignal> abort_signal;
  std::unique_ptr<monitor::Wait> wait = nullptr;
};

void run_signal_handlers() {
  const py::gil_scoped_acquire gil;
  const py::error_scope pending;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

// It must run no Python code, such as `signal.getsignal`, or a pending handler would run too.
bool has_default_handler() {
  const py::gil_scoped_acquire gil;
  const py::error_scope pending;
  const py::object native = py::handle(PyImport_GetModuleDict())["_signal"];
  return native.attr("getsignal")(SIGINT).is(native.attr("default_int_handler"));
}

// It goes ahead of the module's own translator. See [Note: Ctrl-C].
void translate_interruption(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    try {
      if (error.kind() == Error::Kind::peer_lost) monitor::interrupts::run_handlers();
      monitor::interrupts::rethrow();
    } catch (py::error_already_set& raised) {
      return raised.restore();
    }
    throw;
  }
}

void bind_waits(py::module_& module) {
  using namespace monitor;
  interrupts::serve({run_signal_handlers, has_default_handler,
                     reinterpret_cast<const void*>(&PyErr_CheckSignals)});
  py::register_local_exception_translator(translate_interruption);

  py::class_<RankStatus, std::shared_ptr<RankStatus>>(module, "RankStatus")
      .def(
          "follow",
          [](std::shared_ptr<RankStatus> self, Group& group) { group.report_to(std::move(self)); },
          WithoutGil())
      .def("end_forward", &RankStatus::end_forward)
      .def("note_hooked_bucket", &RankStatus::note_hooked_bucket)
      .def("tell", &RankStatus::tell);

  py::class_<WaitContext>(module, "Wait")
      .def(py::init([](std::shared_ptr<AbortSignal> abort_signal) {
        return WaitContext{std::move(abort_signal)};
      }))
      .def("__enter__",
           [](WaitContext& self) { self.wait = std::make_unique<Wait>(self.abort_signal); })
      .def("__exit__", [](WaitContext& self, const py::args&) { self.wait.reset(); });

  module.def(
      "keep_watch",
      [](double seconds, uintptr_t main_thread) {
        return keep_watch(Seconds(seconds), main_thread);
      },
      WithoutGil());
  module.def("wake_watch", &wake_watch);
}

void bind_aborter(py::module_& module) {
  py::class_<Aborter, std::shared_ptr<Aborter>>(module, "Aborter")
      .def(py::init([](const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                       std::optional<Aborter::Seconds> host_timeout) {
        return std::make_shared<Aborter>(group->getBackend(c10::kCUDA), host_timeout);
      }))
      .def("start", &Aborter::start)
      .def("wait", &Aborter::wait, WithoutGil())
      .def("connect", &Aborter::connect, WithoutGil())
      .def("share_with_user", &Aborter::share_with_user)
      .def_static("note_python_exits", &Aborter::note_python_exits, WithoutGil());
}

}  // namespace

void bind_monitor(py::module_& module) {
  using namespace monitor;
  bind_waits(module);
  bind_aborter(module);
  py::class_<AbortSignal, std::shared_ptr<AbortSignal>>(module, "AbortSignal")
      .def(py::init<>())
      .def(py::init<std::shared_ptr<RankStatus>>())
      .def_property_readonly("rank_status", &AbortSignal::rank_status)
      .def("interrupt", &AbortSignal::interrupt, WithoutGil())
      .def_property_readonly("is_interrupted", &AbortSignal::is_interrupted)
      .def("trip", &AbortSignal::trip, WithoutGil())
      .def_property_readonly("is_tripped", &AbortSignal::is_tripped)
      .def("blame", &AbortSignal::blame, WithoutGil())
      .def("check", &AbortSignal::check);

  py::class_<PeerMonitor, AbortSignal, std::shared_ptr<PeerMonitor>>(module, "PeerMonitor")
      .def(py::init<uint64_t, int, int, std::optional<Seconds>>())
      .def_property_readonly("address", &PeerMonitor::address)
      .def("neighbours", &PeerMonitor::neighbours)
      .def("watch", &PeerMonitor::watch)
      .def("leave", &PeerMonitor::leave, WithoutGil());

  py::class_<Message>(module, "Message")
      .def(py::init<uint32_t, uint32_t, uint64_t, uint64_t>())
      .def_readonly("kind", &Message::kind)
      .def_readonly("token", &Message::token)
      .def_readonly("value", &Message::value)
      .def_property_readonly("is_loss", [](const Message& it) { return it.kind == Mailbox::kLoss; })
      .def_property_readonly("is_silence", [](const Message& it) {
        return static_cast<HeartbeatLinks::Cause>(it.detail) == HeartbeatLinks::Cause::silent;
      });

  py::class_<Mailbox>(module, "Mailbox")
      .def(py::init<uint64_t, uint64_t, Seconds>())
      .def_property_readonly("address", [](Mailbox& self) { return self.lines().address(); })
      .def("watch", [](Mailbox& self,
                       const std::map<uint64_t, std::string>& all) { self.lines().watch(all); })
      .def("tell", [](Mailbox& self, const Message& message) { self.lines().tell(message); })
      .def("close", [](Mailbox& self) { self.lines().close(); })
      .def_property_readonly("rank_status", &Mailbox::rank_status)
      .def("post", &Mailbox::post)
      .def("collect", &Mailbox::collect, WithoutGil());

  module.def(
      "sever", [](const c10::intrusive_ptr<c10d::ProcessGroup>& group) { sever(*group); },
      WithoutGil());
}

}  // namespace bucketred
