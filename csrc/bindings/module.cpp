#include "bindings/python.h"
#include "bindings/snapshot.h"
#include "kernels/pack.h"
#include "transport/solo.h"

namespace bucketred {
namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

py::dict to_dict(const Counts& counts) {
  py::dict dict;
  for (const Counter& counter : kCounters) dict[counter.name] = counts.*counter.field;
  return dict;
}

py::dict to_dict(const Stats& stats) {
  using namespace py::literals;
  py::list recent;
  for (const RoundRecord& round : stats.recent) {
    recent.append(py::dict("aborted"_a = round.aborted,
                           "backward_seconds"_a = round.backward_seconds,
                           "exposed_seconds"_a = round.exposed_seconds, **to_dict(round.counts)));
  }
  return py::dict("rounds"_a = stats.rounds, "aborted_rounds"_a = stats.aborted_rounds,
                  "plans"_a = stats.plans, "buckets"_a = stats.buckets,
                  "bucket_bytes"_a = stats.bucket_bytes, **to_dict(stats.totals),
                  "recent"_a = recent);
}

void bind_values(py::module_& module) {
  py::enum_<Role>(module, "Role")
      .value("parameter", Role::parameter)
      .value("buffer", Role::buffer)
      .value("cache", Role::cache)
      .value("sharded", Role::sharded);

  py::enum_<Voided>(module, "Voided")
      .value("no", Voided::no)
      .value("here", Voided::here)
      .value("announced", Voided::announced);

  py::enum_<Owner::Event>(module, "Event")
      .value("values_synced", Owner::Event::values_synced)
      .value("round_completed", Owner::Event::round_completed)
      .value("round_voided", Owner::Event::round_voided);

  py::enum_<Failure::Cause>(module, "Cause")
      .value("backward", Failure::Cause::backward)
      .value("user", Failure::Cause::user);

  py::class_<Route>(module, "Route")
      .def(py::init<std::optional<at::ScalarType>, bool>(), py::arg("wire"), py::arg("hooked"));

  py::class_<Attendance>(module, "Attendance")
      .def(py::init<std::optional<int>, std::optional<int>>(), py::arg("divisor"),
           py::arg("buffer_source"));

  py::class_<Options>(module, "Options")
      .def(py::init<Caps, bool, bool, bool, std::unordered_set<std::string>>(), py::arg("caps"),
           py::arg("overlap"), py::arg("sync_at_start"), py::arg("protect_kept_gradients"),
           py::arg("fresh"));
}

void bind_group(py::module_& module) {
  py::class_<autograd::Sinks, std::shared_ptr<autograd::Sinks>>(module, "Sinks")
      .def("set_no_sync",
           [](autograd::Sinks& sinks, bool value) {
             sinks.no_sync = value;
             if (value) sinks.round_is_due = false;
           })
      .def("expect_round", [](autograd::Sinks& sinks) { sinks.round_is_due = true; })
      .def("add", &autograd::Sinks::add);

  py::class_<Group, std::shared_ptr<Group>>(module, "Group")
      .def(py::init([](const py::object& communicators) {
        return std::make_shared<Group>(wrap_transport(communicators), wrap_process(), false);
      }))
      // When its round ends it hands its wrapper over to another group, which must be idle by then.
      .def_static(
          "solo",
          [] { return std::make_shared<Group>(make_solo_transport(), wrap_process(), true); })
      .def("set_roll_call",
           [](Group& group, const py::object& caller) {
             auto roll_call = caller.is_none() ? nullptr : wrap_roll_call(caller);
             const py::gil_scoped_release release;
             group.set_roll_call(std::move(roll_call));
           })
      .def("last_arrived", &Group::last_arrived, WithoutGil())
      .def("serve", &Group::serve, WithoutGil())
      .def("sync_values", &Group::sync_values, WithoutGil())
      .def("set_route", &Group::set_route, WithoutGil())
      .def("add",
           [](Group& group, const py::object& owner, Options options, Route route) {
             std::unique_ptr<Owner> wrapped = wrap_owner(owner);
             const py::gil_scoped_release release;
             return group.add(std::move(wrapped), std::move(options), route);
           })
      .def(
          "poll",
          [](Group& group, const std::string& mine) {
            std::vector<std::pair<std::string, std::vector<int>>> answers;
            for (Answer& each : group.poll(mine)) answers.emplace_back(each.text, each.ranks);
            return answers;
          },
          WithoutGil())
      .def("stats",
           [](Group& group, WrapperId id) {
             std::optional<py::gil_scoped_release> release(std::in_place);
             const Stats stats = group.stats(id);
             release.reset();
             return to_dict(stats);
           })
      .def("close", &Group::close, WithoutGil())
      .def("sinks", &Group::sinks, WithoutGil())
      .def("anticipate", &Group::anticipate, WithoutGil())
      .def("is_broken", &Group::is_broken, WithoutGil())
      .def("await_abort", py::overload_cast<>(&Group::await_abort), WithoutGil())
      .def("begin_forward", &Group::begin_forward, WithoutGil())
      .def("take_voided", &Group::take_voided, WithoutGil())
      .def("reduce", &Group::reduce, WithoutGil())
      .def("abort_step", &Group::abort_step, WithoutGil());

  module.def("name_ranks", [](const std::vector<int>& ranks) { return name_ranks(ranks); });
  module.def("is_lent", [](const at::Tensor& tensor) {
    return kernels::is_plain(tensor) && Lease::is_one(tensor.storage());
  });
}

void bind_stock_hook(py::module_& module) {
  py::class_<StockHook, std::shared_ptr<StockHook>>(module, "StockHook")
      .def(py::init([](const py::object& communicators, std::optional<at::ScalarType> wire) {
        return std::shared_ptr<StockHook>(new StockHook(wrap_transport(communicators), wire),
                                          [](StockHook* hook) {
                                            const py::gil_scoped_release release;
                                            delete hook;
                                          });
      }))
      .def("submit", &submit_bucket)
      .def("finish_or_abandon", &StockHook::finish_or_abandon, WithoutGil());
}

void bind_snapshot(py::module_& module) {
  py::class_<Snapshot>(module, "Snapshot")
      .def(py::init<>())
      .def("add_dict", [](Snapshot& self, const py::dict& dict) { self.add_dict(dict.ptr()); })
      .def("add_item", [](Snapshot& self, const py::dict& dict,
                          const py::str& key) { self.add_item(dict.ptr(), key.ptr()); })
      .def("is_current", &Snapshot::is_current);
}

// For tests and benchmarks, which are trusted to describe their pieces truly.
void bind_kernels(py::module_& module) {
  using namespace kernels;
  py::enum_<Mode>(module, "Mode")
      .value("pack", Mode::pack)
      .value("unpack", Mode::unpack)
      .value("add", Mode::add);
  py::enum_<Launcher>(module, "Launcher")
      .value("automatic", Launcher::automatic)
      .value("tiles_on_cpu", Launcher::tiles_on_cpu)
      .value("foreach", Launcher::foreach);

  using PieceTuple = std::tuple<std::optional<at::Tensor>, int64_t, int64_t, std::vector<int64_t>>;
  module.def(
      "move",
      [](Mode mode, const std::vector<PieceTuple>& tuples, const at::Tensor& bucket, double scale,
         Launcher launcher) {
        std::vector<Piece> pieces;
        for (const auto& [tensor, offset, numel, order] : tuples) {
          TORCH_CHECK(offset >= 0 && offset + numel <= bucket.numel(), "piece outside the bucket");
          pieces.push_back({tensor ? &*tensor : nullptr, offset, numel, order});
        }
        move(mode, pieces, bucket, scale, launcher);
      },
      WithoutGil());
  module.def("is_fused", &is_fused);
}

}  // namespace
}  // namespace bucketred

PYBIND11_MODULE(_C, module) {
  pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const bucketred::Error& error) {
      bucketred::set_python_error(error);
    }
  });
  // Python runs a pending call between two instructions, so right after `register_hook`.
  bucketred::autograd::Tap::on_cleared([] {
    Py_AddPendingCall(
        [](void*) {
          bucketred::autograd::Tap::repair_all();
          return 0;
        },
        nullptr);
  });
  bucketred::bind_values(module);
  bucketred::bind_group(module);
  bucketred::bind_stock_hook(module);
  bucketred::bind_snapshot(module);
  bucketred::bind_kernels(module);
}
