#include <signal.h>

#include "bindings/python.h"
#include "monitor/abort_on_loss.h"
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
  interrupts::set_interpreter({run_signal_handlers, has_default_handler,
                               reinterpret_cast<const void*>(&PyErr_CheckSignals)});
  py::register_local_exception_translator(translate_interruption);

  py::class_<WaitContext>(module, "Wait")
      .def(py::init([](std::shared_ptr<AbortSignal> abort_signal) {
        return WaitContext{std::move(abort_signal)};
      }))
      .def("__enter__",
           [](WaitContext& self) { self.wait = std::make_unique<Wait>(self.abort_signal); })
      .def("__exit__", [](WaitContext& self, const py::args&) { self.wait.reset(); });

  module.def("watchdog_sleep", &watchdog_sleep, WithoutGil());
  module.def("wake_watchdog", &wake_watchdog);
}

void bind_status(py::module_& module) {
  using namespace monitor;
  using Snapshot = RankStatus::Snapshot;
  BIND_ENUM(module, "RankActivity", RankStatus::Activity, outside, forward, after_forward, backward,
            after_backward, round, assembly, boundary, call, comm_hook);

  py::class_<Snapshot>(module, "StatusSnapshot")
      .def_readonly("activity", &Snapshot::activity)
      .def_readonly("rounds", &Snapshot::rounds)
      .def_readonly("buckets", &Snapshot::buckets)
      .def_readonly("skipped_before", &Snapshot::skipped_before)
      .def_readonly("dropped", &Snapshot::dropped)
      .def_readonly("activity_ms", &Snapshot::activity_ms)
      .def_readonly("wait_ms", &Snapshot::wait_ms)
      .def_readonly("other_wait_ms", &Snapshot::other_wait_ms)
      .def_property_readonly("is_in_round", &Snapshot::is_in_round);

  const auto follow = [](std::shared_ptr<RankStatus> self, Group& group) {
    group.lock()->rank_status = self;
  };
  py::class_<RankStatus, std::shared_ptr<RankStatus>>(module, "RankStatus")
      .def("follow", follow, WithoutGil())
      .def("end_forward", &RankStatus::end_forward)
      .def("note_hooked_bucket", &RankStatus::note_hooked_bucket)
      .def("snapshot", &RankStatus::snapshot);

  BIND_ENUM(module, "NoReply", NoReply, silent, gone, unreachable);

  // A report's daemon thread may return while the interpreter exits. Python then unwinds it as it
  // takes the GIL, which inside a guard's destructor would abort the process.
  module.def("query_status", [](const std::map<int, std::string>& addresses, uint64_t secret) {
    PyThreadState* const state = PyEval_SaveThread();
    std::map<int, StatusReply> replies;
    try {
      replies = query_status(addresses, secret);
    } catch (const std::exception&) {
      PyEval_RestoreThread(state);
      throw;
    }
    PyEval_RestoreThread(state);
    return replies;
  });
}

void bind_peer_monitor(py::module_& module) {
  using namespace monitor;
  BIND_ENUM(module, "MessageKind", Message::Kind, goodbye, regroup, join_request, peer_closed,
            peer_refused, peer_silent);

  py::class_<Message>(module, "Message")
      .def(py::init([](Message::Kind kind, uint64_t token, uint64_t value) {
        return Message{kind, 0, token, value};
      }))
      .def_readonly("kind", &Message::kind)
      .def_readonly("token", &Message::token)
      .def_readonly("value", &Message::value);

  py::class_<PeerMonitor, std::shared_ptr<PeerMonitor>>(module, "PeerMonitor")
      .def(py::init<uint64_t, uint64_t, std::optional<Seconds>>())
      .def_property_readonly("address", &PeerMonitor::address)
      .def_property_readonly("rank_status", &PeerMonitor::rank_status)
      .def("check_listening", &PeerMonitor::check_listening)
      .def("watch", &PeerMonitor::watch)
      .def("broadcast", &PeerMonitor::broadcast)
      .def("post", &PeerMonitor::post)
      .def("take_events", &PeerMonitor::take_events, WithoutGil())
      .def("close", &PeerMonitor::close);

  py::class_<AbortOnLoss, AbortSignal, std::shared_ptr<AbortOnLoss>>(module, "AbortOnLoss")
      .def(py::init<std::shared_ptr<PeerMonitor>>())
      .def("watch", &AbortOnLoss::watch)
      .def("leave", &AbortOnLoss::leave, WithoutGil());
}

}  // namespace

void bind_monitor(py::module_& module) {
  using namespace monitor;
  bind_status(module);
  bind_waits(module);
  py::class_<AbortSignal, std::shared_ptr<AbortSignal>>(module, "AbortSignal")
      .def(py::init<>())
      .def(py::init<std::shared_ptr<RankStatus>>())
      .def_property_readonly("rank_status", &AbortSignal::rank_status)
      .def("interrupt", &AbortSignal::interrupt, WithoutGil())
      .def_property_readonly("is_interrupted", &AbortSignal::is_interrupted)
      .def("abort", &AbortSignal::abort, WithoutGil())
      .def_property_readonly("is_aborted", &AbortSignal::is_aborted)
      .def("describe_loss", &AbortSignal::describe_loss, WithoutGil())
      .def("check", &AbortSignal::check);

  bind_peer_monitor(module);

  py::class_<Aborter, std::shared_ptr<Aborter>>(module, "Aborter")
      .def(py::init([](const GroupPtr& group, std::optional<Aborter::Seconds> host_timeout) {
        return Aborter::create(group->getBackend(c10::kCUDA), host_timeout);
      }))
      .def("start", &Aborter::start)
      .def("wait", &Aborter::wait, WithoutGil())
      .def("connect", &Aborter::connect, WithoutGil())
      .def("share_with_user", &Aborter::share_with_user)
      .def_static("note_python_exits", &Aborter::note_python_exits, WithoutGil());
  def_without_gil(module, "sever", [](const GroupPtr& group) { sever(*group); });
}

}  // namespace bucketred
