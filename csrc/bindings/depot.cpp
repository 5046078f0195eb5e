#include <pybind11/chrono.h>

#include "autograd/compat.h"
#include "bindings/python.h"
#include "depot/hollow.h"
#include "depot/ordered_supply.h"
#include "depot/served_supply.h"
#include "depot/server.h"
#include "depot/shared_supply.h"

namespace bucketred {
namespace {

// The shards of each unit's parameters, which are hollow.
using Members = std::vector<std::vector<std::shared_ptr<Shard>>>;

Units make_units(const Members& members, int rank) {
  Units units;
  for (const auto& shards : members) {
    std::vector<Cut> cuts;
    for (const auto& shard : shards) cuts.push_back(shard->cut());
    const at::Tensor& first = shards.at(0)->parameter();
    units.emplace_back(std::move(cuts), rank, first.scalar_type(), first.device());
  }
  return units;
}

Units make_units_with_shares(const Members& members, int rank, bool is_offloaded) {
  Units units = make_units(members, rank);
  for (Unit& unit : units) unit.allocate_share(is_offloaded);
  return units;
}

std::shared_ptr<Depot> move_in(const Members& members, std::unique_ptr<Supply> supply,
                               int64_t cap) {
  auto depot = std::make_shared<Depot>(std::move(supply), cap);
  for (size_t unit = 0; unit < members.size(); ++unit) {
    for (size_t member = 0; member < members[unit].size(); ++member) {
      const std::shared_ptr<Home> home = home_of(members[unit][member]->parameter());
      TORCH_CHECK(home, "Only a hollow parameter can move into a depot.");
      home->depot = depot;
      home->unit = unit;
      home->member = member;
    }
  }
  return depot;
}

auto in_turns(void (Turns::*call)()) {
  return [call](Group& group) { group.with_turns([&](Turns& turns) { (turns.*call)(); }); };
}

void bind_hollow(py::module_& module) {
  py::class_<Home, std::shared_ptr<Home>>(module, "Home")
      .def_readonly("name", &Home::name)
      .def_readwrite("is_blank", &Home::is_blank)
      .def_readonly("depot", &Home::depot)
      .def("start",
           [](const Home& home) { return home.cut().start(home.depot->units()[home.unit].rank); })
      .def("slice", &Home::slice);

  module.def("home_of", &home_of);
  module.def("home_of_parameter", &home_of_parameter);
  module.def("make_hollow",
             [](std::string name, const std::vector<int64_t>& sizes, at::ScalarType type,
                c10::Device device) { return make_hollow(std::move(name), sizes, type, device); });
  module.def("gather", &gather, WithoutGil());
  module.def("make_hollow_cast", &make_hollow_cast);
  module.def("replace_data", &autograd::replace_data);
  module.def("set_dispatching", &autograd::set_dispatching);
}

}  // namespace

void bind_depot(py::module_& module) {
  using namespace py::literals;
  py::class_<Unit>(module, "Unit").def_static("with_shares", &make_units_with_shares, WithoutGil());
  py::class_<Depot, std::shared_ptr<Depot>>(module, "Depot")
      .def_static(
          "shared",
          [](const Members& members, int rank, int64_t cap, SharedMemory memory) {
            return move_in(members, make_shared_supply(make_units(members, rank), memory), cap);
          },
          WithoutGil())
      .def_static("served",
                  [](const Members& members, Units units, int64_t cap, const py::object& mail) {
                    return move_in(members, make_served_supply(std::move(units), wrap_mail(mail)),
                                   cap);
                  })
      .def_static(
          "ordered",
          [](const Members& members, Units units, int64_t cap, std::shared_ptr<Group> group,
             WrapperId id, std::chrono::milliseconds patience) {
            return move_in(members, make_ordered_supply(std::move(units), group, id, patience),
                           cap);
          },
          WithoutGil())
      .def("begin_writing", &Depot::begin_writing, WithoutGil())
      .def("end_writing", &Depot::end_writing, WithoutGil())
      .def("forget", &Depot::forget, WithoutGil())
      .def("counts", [](Depot& depot) {
        std::optional<py::gil_scoped_release> release(std::in_place);
        const Depot::Counts counts = depot.counts();
        release.reset();
        return py::dict("gathers"_a = counts.gathers, "gathered_bytes"_a = counts.gathered_bytes,
                        "unforeseen_gathers"_a = counts.unforeseen_gathers,
                        "wasted_gathers"_a = counts.wasted_gathers);
      });
  bind_hollow(module);

  module.def("begin_forward_turns", in_turns(&Turns::begin_forward), WithoutGil());
  module.def("end_forward_turns", in_turns(&Turns::end_forward), WithoutGil());
  module.def("begin_serving", in_turns(&Turns::begin_serving), WithoutGil());
  module.def("end_serving", in_turns(&Turns::end_serving), WithoutGil());
  module.def(
      "waited_turns",
      [](Group& group) {
        int64_t waits = 0;
        group.with_turns([&](Turns& turns) { waits = turns.waits(); });
        return waits;
      },
      WithoutGil());
  module.def("finish_serving", &Server::finish_all, WithoutGil());
}

}  // namespace bucketred
