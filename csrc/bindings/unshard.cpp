#include <pybind11/chrono.h>

#include "autograd/compat.h"
#include "bindings/python.h"
#include "shard/ordered_gather.h"
#include "shard/sharded_param.h"

namespace bucketred {
namespace {

// The shards of each unit's parameters.
using Members = std::vector<std::vector<std::shared_ptr<Shard>>>;

Units make_units(const Members& members, int rank) {
  Units units;
  for (const auto& shards : members) {
    std::vector<ShardSpec> cuts;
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

std::shared_ptr<UnshardCache> make_cache(const Members& members,
                                         std::unique_ptr<GatherBackend> backend, int64_t cap) {
  auto cache = std::make_shared<UnshardCache>(std::move(backend), cap);
  for (size_t unit = 0; unit < members.size(); ++unit) {
    for (size_t member = 0; member < members[unit].size(); ++member) {
      const std::shared_ptr<ShardedStorage> storage =
          sharded_storage(members[unit][member]->parameter());
      TORCH_CHECK(storage, "Only a sharded parameter can be put in an UnshardCache.");
      storage->unshard_cache = cache;
      storage->unit = unit;
      storage->member = member;
    }
  }
  return cache;
}

auto on_scheduler(void (OrderedScheduler::*call)()) {
  return [call](Group& group) { with_ordered_scheduler(group, std::mem_fn(call)); };
}

void bind_sharded_tensors(py::module_& module) {
  py::class_<ShardedStorage, std::shared_ptr<ShardedStorage>>(module, "ShardedStorage")
      .def_readonly("name", &ShardedStorage::name)
      .def_readwrite("is_uninitialized", &ShardedStorage::is_uninitialized)
      .def_readonly("unshard_cache", &ShardedStorage::unshard_cache)
      .def("start",
           [](const ShardedStorage& storage) {
             return storage.cut().start(storage.unshard_cache->units()[storage.unit].rank);
           })
      .def("slice", &ShardedStorage::slice);

  module.def("sharded_storage", &sharded_storage);
  module.def("sharded_param_storage", &sharded_param_storage);
  module.def("make_sharded_tensor", [](std::string name, const std::vector<int64_t>& sizes,
                                       at::ScalarType type, c10::Device device) {
    return make_sharded_tensor(std::move(name), sizes, type, device);
  });
  module.def("gather", &gather, WithoutGil());
  module.def("make_sharded_cast", &make_sharded_cast);
  module.def("replace_data", &autograd::replace_data);
  module.def("set_dispatching", &autograd::set_dispatching);
}

}  // namespace

void bind_unshard_cache(py::module_& module) {
  using namespace py::literals;
  py::class_<Unit>(module, "Unit").def_static("with_shares", &make_units_with_shares, WithoutGil());
  py::class_<UnshardCache, std::shared_ptr<UnshardCache>>(module, "UnshardCache")
      .def_static(
          "shared",
          [](const Members& members, int rank, int64_t cap, SharedMemory memory) {
            return make_cache(members,
                              make_shared_gather_backend(make_units(members, rank), memory), cap);
          },
          WithoutGil())
      .def_static(
          "served",
          [](const Members& members, Units units, int64_t cap, const py::object& communicators) {
            return make_cache(
                members,
                make_served_gather_backend(std::move(units), wrap_point_to_point(communicators)),
                cap);
          })
      .def_static(
          "ordered",
          [](const Members& members, Units units, int64_t cap, std::shared_ptr<Group> group,
             WrapperId id, std::chrono::milliseconds timeout) {
            return make_cache(
                members, make_ordered_gather_backend(std::move(units), group, id, timeout), cap);
          },
          WithoutGil())
      .def("begin_writing", &UnshardCache::begin_writing, WithoutGil())
      .def("end_writing", &UnshardCache::end_writing, WithoutGil())
      .def("forget", &UnshardCache::forget, WithoutGil())
      .def("counts", [](UnshardCache& unshard_cache) {
        std::optional<py::gil_scoped_release> release(std::in_place);
        const UnshardCache::Counts counts = unshard_cache.counts();
        release.reset();
        return py::dict("gathers"_a = counts.gathers, "gathered_bytes"_a = counts.gathered_bytes,
                        "unforeseen_gathers"_a = counts.unforeseen_gathers,
                        "wasted_gathers"_a = counts.wasted_gathers);
      });
  bind_sharded_tensors(module);

  module.def("begin_ordered_forward", on_scheduler(&OrderedScheduler::begin_forward), WithoutGil());
  module.def("end_ordered_forward", on_scheduler(&OrderedScheduler::end_forward), WithoutGil());
  module.def("begin_serving", on_scheduler(&OrderedScheduler::begin_serving), WithoutGil());
  module.def("end_serving", on_scheduler(&OrderedScheduler::end_serving), WithoutGil());
  module.def(
      "ordered_waits",
      [](Group& group) {
        int64_t waits = 0;
        with_ordered_scheduler(group, [&](OrderedScheduler& each) { waits = each.waits(); });
        return waits;
      },
      WithoutGil());
  module.def("finish_serving", &finish_serving, WithoutGil());
}

}  // namespace bucketred
