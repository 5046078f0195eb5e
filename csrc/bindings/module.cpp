#include <pybind11/functional.h>

#include "bindings/python.h"
#include "bindings/snapshot.h"
#include "core/names.h"
#include "kernels/pack.h"
#include "kernels/slices.h"

namespace bucketred {
namespace {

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
      .value("user", Failure::Cause::user)
      .value("waiting", Failure::Cause::waiting);

  py::class_<Route>(module, "Route")
      .def(py::init<std::optional<at::ScalarType>, bool>(), py::arg("wire"), py::arg("hooked"))
      .def_readonly("wire", &Route::wire)
      .def_readonly("hooked", &Route::hooked);

  py::class_<Attendance>(module, "Attendance")
      .def(py::init<std::optional<int>, std::optional<int>>(), py::arg("divisor"),
           py::arg("buffer_source"));

  py::class_<Options>(module, "Options")
      .def(py::init<Caps, bool, bool, bool, bool, std::unordered_set<std::string>, int, bool, bool,
                    bool>(),
           py::arg("caps"), py::arg("overlap"), py::arg("shared_memory"), py::arg("sync_at_start"),
           py::arg("protect_kept_gradients"), py::arg("fresh"), py::arg("stage") = 0,
           py::arg("strict") = false, py::arg("find_nonfinite") = false,
           py::arg("lazy_buckets") = false);
}

void bind_group(py::module_& module) {
  py::class_<autograd::OutputHooks, std::shared_ptr<autograd::OutputHooks>>(module, "OutputHooks")
      .def("set_no_sync",
           [](autograd::OutputHooks& output_hooks, bool value) {
             output_hooks.no_sync = value;
             if (value) output_hooks.round_is_due = false;
           })
      .def("expect_round",
           [](autograd::OutputHooks& output_hooks) { output_hooks.round_is_due = true; })
      .def("add", &autograd::OutputHooks::add);

  py::class_<Group, std::shared_ptr<Group>>(module, "Group")
      .def(py::init([](const py::object& communicators) {
        return std::make_shared<Group>(wrap_transport(communicators), wrap_process(), false);
      }))
      // When its round ends it hands its wrapper over to another group, which must be idle by then.
      .def_static(
          "solo",
          [] { return std::make_shared<Group>(make_solo_transport(), wrap_process(), true); })
      .def_static("elastic",
                  [](const py::object& membership) {
                    return std::make_shared<Group>(wrap_membership(membership), wrap_process());
                  })
      .def("is_accumulating", &Group::is_accumulating, WithoutGil())
      .def("pass_boundary", &Group::pass_boundary, WithoutGil())
      .def("set_join_sync",
           [](Group& group, const py::object& caller) {
             auto join_sync = caller.is_none() ? nullptr : wrap_join_sync(caller);
             const py::gil_scoped_release release;
             group.set_join_sync(std::move(join_sync));
           })
      .def("last_arrived", &Group::last_arrived, WithoutGil())
      .def("share_memory", &Group::share_memory, WithoutGil())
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
          "all_gather_bytes",
          [](Group& group, const std::string& call, const std::string& mine) {
            return to_pairs(group.all_gather_bytes(call, mine));
          },
          WithoutGil())
      .def("stats",
           [](Group& group, WrapperId id, bool detail) {
             std::optional<py::gil_scoped_release> release(std::in_place);
             const Stats stats = group.stats(id, detail);
             release.reset();
             return stats_to_dict(stats, detail);
           })
      .def("close", &Group::close, WithoutGil())
      .def("output_hooks", &Group::output_hooks, WithoutGil())
      .def("anticipate", &Group::anticipate, WithoutGil())
      .def("set_rider", &Group::set_rider, WithoutGil())
      .def("merged_rider", &Group::merged_rider, WithoutGil())
      .def("is_broken", &Group::is_broken, WithoutGil())
      .def("await_abort", py::overload_cast<>(&Group::await_abort), WithoutGil())
      .def("begin_forward", &Group::begin_forward, WithoutGil())
      .def("take_voided", &Group::take_voided, WithoutGil())
      .def("assemble", &Group::assemble, WithoutGil())
      .def("meet_for_step", &Group::meet_for_step, WithoutGil())
      .def("rounds_run", &Group::rounds_run)
      .def("habits", &Group::habits, WithoutGil())
      .def("resume", &Group::resume, WithoutGil())
      .def("shards", &Group::shards, WithoutGil())
      .def("update", &Group::update, WithoutGil())
      .def("broadcast", &Group::broadcast, WithoutGil())
      .def("is_ordered", &Group::is_ordered, WithoutGil())
      .def("reduce", &Group::reduce, WithoutGil())
      .def("abort_step", &Group::abort_step, WithoutGil());

  module.def("name_ranks", [](const std::vector<int>& ranks) { return name_ranks(ranks); });
  module.def("name_parameters",
             [](const std::vector<std::string>& names) { return name_parameters(names); });
  module.def("is_lent", [](const at::Tensor& tensor) {
    return kernels::is_plain(tensor) && BucketView::is_one(tensor.storage());
  });
}

void bind_shard(py::module_& module) {
  py::class_<Shard, std::shared_ptr<Shard>>(module, "Shard")
      .def_property_readonly("parameter", &Shard::parameter)
      .def_property_readonly("start", &Shard::start)
      .def_property_readonly("stop", &Shard::stop)
      .def_readonly("index", &Shard::index)
      .def_readonly("factor", &Shard::factor)
      .def_readwrite("squares", &Shard::squares)
      .def_readwrite("is_kept", &Shard::is_kept)
      .def("weights", &Shard::weights)
      .def("scale", &Shard::scale)
      .def("is_current", &Shard::is_current)
      .def("is_in_grad", &Shard::is_in_grad)
      .def("gradient", &Shard::gradient)
      .def("gradient_in", &Shard::gradient_in)
      .def("edit", &Shard::edit);

  module.def(
      "sums_of_squares",
      [](const std::vector<at::Tensor>& slices) {
        std::vector<double> sums;
        for (const at::Tensor& slice : slices) sums.push_back(kernels::sum_of_squares(slice));
        return sums;
      },
      WithoutGil());
  module.def("follow", &kernels::follow);
}

void bind_stock_hook(py::module_& module) {
  py::class_<StockHook, std::shared_ptr<StockHook>>(module, "StockHook")
      .def(py::init([](const py::object& communicators, std::optional<SharedMemory> memory,
                       std::optional<at::ScalarType> wire) {
        return std::shared_ptr<StockHook>(
            new StockHook(wrap_transport(communicators, memory), wire), [](StockHook* hook) {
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
  bucketred::autograd::GradHook::on_cleared([] {
    Py_AddPendingCall(
        [](void*) {
          bucketred::autograd::GradHook::repair_all();
          return 0;
        },
        nullptr);
  });
  bucketred::bind_values(module);
  bucketred::bind_monitor(module);
  bucketred::bind_transport(module);
  bucketred::bind_shard(module);
  bucketred::bind_group(module);
  bucketred::bind_unshard_cache(module);
  bucketred::bind_stock_hook(module);
  bucketred::bind_snapshot(module);
  bucketred::bind_kernels(module);
}
