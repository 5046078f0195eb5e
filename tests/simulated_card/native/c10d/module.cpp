// The Python module. It is in this folder because it needs the same heavy headers.
#include <pybind11/chrono.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/generators.h"
#include "aten/install.h"
#include "aten/tensors.h"
#include "c10d/missing_parts.h"
#include "c10d/nccl.h"
#include "card/findings.h"
#include "card/memory.h"
#include "card/process.h"
#include "card/streams.h"

namespace simulated_card {
namespace {

namespace py = pybind11;

void install(int cards) {
  TORCH_CHECK_VALUE(cards >= 1 && cards <= kMaxCards, "SIMULATED_CARDS must be from 1 to ",
                    kMaxCards, ", and is ", cards, ".");
  set_up_process(cards);
  install_device();
  install_factories();
  install_copies();
  install_operators();
  install_gloo_all_reduce();
  install_reducer_timer();
}

void await_collectives() {
  for (int card = 0; card < card_count(); ++card) {
    finish_collectives(card, Progress::State::stranded);
  }
}

void bind_nccl(py::module_& module) {
  using OptionsPointer = c10::intrusive_ptr<NcclOptions>;
  const auto copy = [](const NcclOptions& options, const py::args&) {
    return c10::make_intrusive<NcclOptions>(options);
  };
  py::class_<Nccl, c10d::Backend, c10::intrusive_ptr<Nccl>> nccl(module, "ProcessGroupNCCL");
  py::class_<NcclOptions::Config>(nccl, "NCCLConfig")
      .def_readwrite("blocking", &NcclOptions::Config::blocking);
  py::class_<NcclOptions, c10d::Backend::Options, OptionsPointer>(nccl, "Options",
                                                                  py::dynamic_attr())
      .def(py::init<bool>(), py::arg("is_high_priority_stream") = false)
      .def("__copy__", copy)
      .def("__deepcopy__", copy)
      .def_readwrite("is_high_priority_stream", &NcclOptions::is_high_priority_stream)
      .def_readwrite("config", &NcclOptions::config);
  nccl.def(py::init<c10::intrusive_ptr<c10d::Store>, int, int, OptionsPointer>())
      .def_property_readonly("options", &Nccl::options)
      .def_property("bound_device_id", &Nccl::getBoundDeviceId, &Nccl::setBoundDeviceId)
      .def("_set_default_timeout", &Nccl::setTimeout)
      .def("_is_initialized", &Nccl::is_connected)
      .def("perform_nocolor_split", [](Nccl&, const py::object&) {})
      .def("_group_start", [](Nccl&) {})
      .def("_group_end", [](Nccl&) {});
}

}  // namespace

PYBIND11_MODULE(_simulated_card, module) {
  module.def("install", install);
  bind_nccl(module);

  // For torch.cuda.
  module.def("note_use", note_use);
  module.def("is_in_bad_fork", is_in_bad_fork);
  module.def("current_card", [] { return card_or_current(); });
  module.def("set_current_card", set_current_card);
  module.def("current_stream", [](int card) { return current_stream(card).id; });
  module.def("set_current_stream", [](int card, int id) { set_current_stream({card, id}); });
  module.def("sleep", [](int64_t) { Launch(current_stream(), "launches", "sleep"); });
  module.def("set_sync_debug_mode", set_sync_debug_mode);
  module.def("sync_debug_mode", sync_debug_mode);
  module.def("default_generator", [](int card) { return default_generator(card); });
  module.def("resize_storage", [](const py::object& storage, size_t size) {
    resize_storage(torch::createStorage(storage.ptr()), size);
  });
  module.def("share_waits", share_waits);

  // For tests.
  module.def("take_counts", take_counts);
  module.def("take_reports", take_reports);
  module.def("fail_allocation", fail_allocation);
  module.def("fail_all_allocations", fail_all_allocations);
  module.def("stall_at_random", stall_at_random);
  module.def("hold_aborts", hold_aborts);
  module.def("patience", [] { return patience().count(); });
  module.def("set_patience", [](double seconds) { set_patience(Seconds(seconds)); });
  module.def("await_collectives", await_collectives);
}

}  // namespace simulated_card
