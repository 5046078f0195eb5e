#include "bindings/snapshot.h"
#include "core/names.h"
#include "kernels/pack.h"
#include "kernels/slices.h"

namespace bucketred {
namespace {

void bind_shard(py::module_& module) {
  py::class_<Shard, std::shared_ptr<Shard>>(module, "Shard")
      .def_property_readonly("parameter", &Shard::parameter)
      .def_property_readonly("start", &Shard::start)
      .def_property_readonly("stop", &Shard::stop)
      .def_property_readonly("first", [](const Shard& shard) { return shard.cut().first; })
      .def_property_readonly("width", [](const Shard& shard) { return shard.cut().width; })
      .def_readonly("index", &Shard::index)
      .def_readonly("factor", &Shard::factor)
      .def_readwrite("squares", &Shard::squares)
      .def_readwrite("is_kept", &Shard::is_kept)
      .def_property("whole", &Shard::whole, &Shard::set_whole)
      .def("ensure_mean", &Shard::ensure_mean)
      .def("clear", &Shard::clear)
      .def("weights", &Shard::weights)
      .def("scale", &Shard::scale)
      .def("is_current", &Shard::is_current)
      .def("is_in_grad", &Shard::is_in_grad)
      .def("gradient", &Shard::gradient)
      .def("gradient_in", &Shard::gradient_in)
      .def("edit", &Shard::edit);

  def_without_gil(module, "sums_of_squares", [](const std::vector<at::Tensor>& slices) {
    std::vector<double> sums;
    for (const at::Tensor& slice : slices) sums.push_back(kernels::sum_of_squares(slice));
    return sums;
  });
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

void bind_helpers(py::module_& module) {
  module.def("name_ranks", [](const std::vector<int>& ranks) { return name_ranks(ranks); });
  module.def("name_parameters",
             [](const std::vector<std::string>& names) { return name_parameters(names); });
  module.def("is_bucket_view", [](const at::Tensor& tensor) {
    return kernels::is_plain(tensor) && BucketView::is_view_storage(tensor.storage());
  });
  py::class_<Snapshot>(module, "Snapshot")
      .def(py::init<>())
      .def("add_dict", &Snapshot::add_dict)
      .def("add_item", &Snapshot::add_item)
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
    const auto repair = [](void*) {
      bucketred::autograd::GradHook::repair_all();
      return 0;
    };
    Py_AddPendingCall(repair, nullptr);
  });
  bucketred::bind_helpers(module);
  bucketred::bind_monitor(module);
  bucketred::bind_transport(module);
  bucketred::bind_shard(module);
  bucketred::bind_group(module);
  bucketred::bind_unshard_cache(module);
  bucketred::bind_interpreter(module);
  bucketred::bind_scopes(module);
  bucketred::bind_stock_hook(module);
  bucketred::bind_kernels(module);
}
