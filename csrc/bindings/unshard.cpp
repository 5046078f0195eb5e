// Stage 3.
#include <variant>

#include "autograd/compat.h"
#include "bindings/python.h"
#include "shard/ordered_gather.h"
#include "shard/sharded_param.h"

namespace bucketred {
namespace {

// A unit has the shards of its parameters, or else tensors that are to be cut in bytes.
using Shards = std::vector<std::shared_ptr<Shard>>;
using Tensors = std::vector<at::Tensor>;
using Members = std::vector<std::variant<Shards, Tensors>>;

Tensors tensors_of(const Members::value_type& unit) {
  if (const auto* packed = std::get_if<Tensors>(&unit)) return *packed;
  Tensors parameters;
  for (const auto& shard : std::get<Shards>(unit)) parameters.push_back(shard->parameter());
  return parameters;
}

Units make_units(const Members& members, int rank, int ranks) {
  Units units;
  ShardPlanner planner(ranks);
  for (const auto& unit : members) {
    const Tensors tensors = tensors_of(unit);
    const auto* shards = std::get_if<Shards>(&unit);
    std::vector<ShardSpec> cuts;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto bytes = static_cast<int64_t>(tensors[i].nbytes());
      cuts.push_back(shards ? (*shards)[i]->cut() : planner.cut(bytes));
    }
    const at::Tensor& first = tensors.at(0);
    const at::ScalarType type = shards ? first.scalar_type() : at::kByte;
    units.emplace_back(std::move(cuts), rank, type, first.device());
  }
  return units;
}

Units make_units_with_shares(const Members& members, int rank, int ranks, bool is_offloaded) {
  Units units = make_units(members, rank, ranks);
  for (Unit& unit : units) unit.allocate_share(is_offloaded);
  return units;
}

std::shared_ptr<UnshardCache> make_cache(const Members& members,
                                         std::unique_ptr<GatherBackend> backend, int64_t cap) {
  auto cache = std::make_shared<UnshardCache>(std::move(backend), cap);
  for (size_t unit = 0; unit < members.size(); ++unit) {
    const Tensors tensors = tensors_of(members[unit]);
    for (size_t member = 0; member < tensors.size(); ++member) {
      const std::shared_ptr<ShardedStorage> storage = sharded_storage(tensors[member]);
      TORCH_CHECK(storage, "Only a sharded parameter can be put in an UnshardCache.");
      storage->unshard_cache = cache;
      storage->unit = unit;
      storage->member = member;
    }
  }
  return cache;
}

auto make_shared_cache(const Members& members, int rank, int ranks, int64_t cap,
                       SharedMemory memory) {
  Units units = make_units(members, rank, ranks);
  return make_cache(members, make_shared_gather_backend(std::move(units), memory), cap);
}

auto make_served_cache(const Members& members, Units units, int64_t cap, const py::object& peers) {
  auto backend = make_served_gather_backend(std::move(units), wrap_point_to_point(peers));
  return make_cache(members, std::move(backend), cap);
}

auto make_ordered_cache(const Members& members, Units units, int64_t cap,
                        std::shared_ptr<Group> group, WrapperId id,
                        std::chrono::milliseconds patience, std::shared_ptr<ShareClient> client) {
  auto backend =
      std::make_unique<OrderedGatherBackend>(std::move(units), group, id, patience, client);
  return make_cache(members, std::move(backend), cap);
}

}  // namespace

void bind_unshard_cache(py::module_& module) {
  py::class_<Unit>(module, "Unit").def_static("with_shares", &make_units_with_shares, WithoutGil());
  py::class_<ServedShares, std::shared_ptr<ServedShares>>(module, "ServedShares")
      .def(py::init<Units>())
      .def_property_readonly("address", &ServedShares::address);
  py::class_<ShareClient, std::shared_ptr<ShareClient>>(module, "ShareClient")
      .def(py::init<std::shared_ptr<ServedShares>, std::vector<ShareAddress>, int,
                    std::shared_ptr<AbortSignal>, ShareClient::Duration, ShareClient::Duration>());
  py::class_<UnshardCache, std::shared_ptr<UnshardCache>>(module, "UnshardCache")
      .def_static("shared", &make_shared_cache, WithoutGil())
      .def_static("served", &make_served_cache)
      .def_static("ordered", &make_ordered_cache, WithoutGil())
      .def("begin_writing", &UnshardCache::begin_writing, WithoutGil())
      .def("end_writing", &UnshardCache::end_writing, WithoutGil())
      .def("forget", &UnshardCache::forget, WithoutGil())
      // Python may move their data between host and device, when it could write them.
      .def("shares",
           [](const UnshardCache& unshard_cache) {
             Tensors shares;
             for (const Unit& unit : unshard_cache.units()) shares.push_back(unit.share);
             return shares;
           })
      .def("counts", [](UnshardCache& unshard_cache) {
        std::optional<py::gil_scoped_release> release(std::in_place);
        const UnshardCache::Counts counts = unshard_cache.counts();
        release.reset();
        return py::dict("gathers"_a = counts.gathers, "gathered_bytes"_a = counts.gathered_bytes,
                        "unforeseen_gathers"_a = counts.unforeseen_gathers,
                        "wasted_gathers"_a = counts.wasted_gathers);
      });

  py::class_<ShardedStorage, std::shared_ptr<ShardedStorage>>(module, "ShardedStorage")
      .def_readonly("name", &ShardedStorage::name)
      .def_readwrite("is_uninitialized", &ShardedStorage::is_uninitialized)
      .def_readonly("unshard_cache", &ShardedStorage::unshard_cache)
      .def("start", &ShardedStorage::start)
      .def("slice", &ShardedStorage::slice);

  module.def("sharded_storage", &sharded_storage);
  module.def("sharded_param_storage", &sharded_param_storage);
  module.def("make_sharded_tensor", &make_sharded_tensor);
  module.def("gather", &gather, WithoutGil());
  module.def("make_sharded_cast", &make_sharded_cast);
  module.def("replace_data", &autograd::replace_data);
  module.def("set_dispatching", &autograd::set_dispatching);

  const auto def_ordered = [&](const char* name, void (OrderedScheduler::*call)()) {
    def_without_gil(module, name,
                    [call](Group& group) { with_ordered_scheduler(group, std::mem_fn(call)); });
  };
  def_ordered("begin_serving", &OrderedScheduler::begin_serving);
  def_ordered("end_serving", &OrderedScheduler::end_serving);
  const auto def_count = [&](const char* name, int64_t (OrderedScheduler::*get)() const) {
    def_without_gil(module, name, [get](Group& group) {
      int64_t count = 0;
      with_ordered_scheduler(group, [&](OrderedScheduler& each) { count = (each.*get)(); });
      return count;
    });
  };
  def_count("ordered_waits", &OrderedScheduler::waits);
  def_count("lone_gathers", &OrderedScheduler::lone_gathers);
  module.def("serve_shares_at_exit", &serve_shares_at_exit);
  module.def("finish_serving", &finish_serving, WithoutGil());
}

}  // namespace bucketred
