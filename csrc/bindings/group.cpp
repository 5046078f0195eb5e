// `_C.Group`. This is where a wrapper gets its engine and its observers.
#include "bindings/callbacks.h"
#include "diagnostics/dropped_forwards.h"
#include "diagnostics/nonfinite.h"
#include "replicate/replicate_engine.h"

namespace bucketred {
namespace {

// Python's `Options`.
struct WrapperOptions {
  Options reducer;
  int stage;  // Of ZeRO.
  bool strict, find_nonfinite;
};

WrapperOptions make_options(Caps caps, bool overlap, bool shared_memory, bool sync, bool protect,
                            std::unordered_set<std::string> fresh, int stage, bool strict,
                            bool find_nonfinite, bool lazy) {
  const Placement placement = stage ? Placement::sharded() : Placement::replicated();
  const Options options{placement, caps, overlap, shared_memory, sync, protect, fresh, lazy};
  return {options, stage, strict, find_nonfinite};
}

WrapperId add_wrapper(Group& group, const py::object& callee, const WrapperOptions& options,
                      Route route) {
  const WeakObject weak(callee);
  const auto make_grad = [weak](const at::Tensor& parameter, std::shared_ptr<Shard> shard) {
    return weak.call<at::Tensor>("make_sharded_grad", parameter, shard);
  };
  const auto equip = [&](Reducer& reducer, GroupState& state) {
    const EngineContext& context = reducer.context();
    if (context.options.placement.sharded_over) {
      reducer.set_engine(std::make_unique<ShardEngine>(context, state, options.stage, make_grad));
    } else {
      reducer.set_engine(std::make_unique<ReplicateEngine>(context, wrap_comm_hook(weak)));
    }
    reducer.subscribe(std::make_unique<Recorder>(context, options.strict));
    reducer.subscribe(std::make_unique<DroppedForwards>(state));
    if (options.find_nonfinite) reducer.subscribe(std::make_unique<NonfiniteSearch>(context));
  };
  const py::gil_scoped_release release;
  return group.add(std::make_unique<PythonModule>(weak), options.reducer, route, equip);
}

void bind_values(py::module_& module) {
  BIND_ENUM(module, "Role", Role, parameter, buffer, cache, sharded);
  BIND_ENUM(module, "Voided", Voided, no, here, announced);
  BIND_ENUM(module, "Event", ModuleCallbacks::Event, values_synced, round_completed, round_voided);
  BIND_ENUM(module, "Cause", Failure::Cause, backward, user, waiting);

  py::class_<Route>(module, "Route")
      .def(py::init<std::optional<at::ScalarType>, bool>(), "wire"_a, "hooked"_a)
      .def_readonly("wire", &Route::wire);

  py::class_<JoinStatus>(module, "JoinStatus")
      .def(py::init<std::optional<int>, std::optional<int>>(), "divisor"_a, "buffer_source"_a);

  py::class_<WrapperOptions>(module, "Options")
      .def(py::init(&make_options), "caps"_a, "overlap"_a, "shared_memory"_a, "sync_at_start"_a,
           "protect_kept_gradients"_a, "fresh"_a, "stage"_a, "strict"_a, "find_nonfinite"_a,
           "lazy_buckets"_a);

  using autograd::OutputHooks;
  py::class_<OutputHooks, std::shared_ptr<OutputHooks>>(module, "OutputHooks")
      .def("set_no_sync",
           [](OutputHooks& hooks, bool value) {
             hooks.no_sync = value;
             if (value) hooks.round_is_due = false;
           })
      .def("expect_round", [](OutputHooks& hooks) { hooks.round_is_due = true; })
      .def("add", &OutputHooks::add);
}

}  // namespace

void bind_group(py::module_& module) {
  bind_values(module);
  py::class_<Group, std::shared_ptr<Group>> type(module, "Group");
  type.def(py::init([](const py::object& communicators, const py::object& connect_axis) {
    return std::make_shared<Group>(wrap_mesh(communicators, connect_axis),
                                   std::make_unique<Membership>(), PythonProcess::instance());
  }));
  // When its round ends it hands its wrapper over to another group, which must be idle by then.
  type.def_static("solo", [] {
    return std::make_shared<Group>(Mesh(make_solo_transport()), std::make_unique<Membership>(),
                                   PythonProcess::instance(), /*ends_last=*/true);
  });
  type.def_static("elastic", [](const py::object& protocol) {
    const auto transport = std::make_shared<ElasticTransport>();
    auto membership = std::make_unique<ElasticMembership>(
        std::make_unique<PythonMembership>(protocol), transport);
    return std::make_shared<Group>(Mesh(transport), std::move(membership),
                                   PythonProcess::instance());
  });
  type.def("add", &add_wrapper);
  type.def("rounds_run", &Group::rounds_run);
  type.def("stats", &stats_of);
  type.def("set_join_sync", [](Group& group, const py::object& caller) {
    std::function<JoinStatus()> join_sync;
    if (!caller.is_none()) {
      join_sync = [weak = WeakObject(caller)] { return weak.call<JoinStatus>("before_round"); };
    }
    const py::gil_scoped_release release;
    const Group::Locked locked = group.lock();
    if (join_sync) locked->scheduler().check_can_join();
    locked->join_sync = std::move(join_sync);
  });

  // The rest takes the group's lock, and so runs without the GIL.
  const auto def = [&](const char* name, auto function) { type.def(name, function, WithoutGil()); };
  def("close", &Group::close);
  def("begin_forward", &Group::begin_forward);
  def("reduce", &Group::reduce);
  def("abort_step", &Group::abort_step);
  def("assemble", &Group::assemble);
  def("meet_for_step", &Group::meet_for_step);
  def("pass_boundary", &Group::pass_boundary);
  def("serve", &Group::serve);
  def("all_gather_bytes", &Group::all_gather_bytes);
  def("await_abort", [](Group& group) { group.await_abort(); });
  def("take_voided",
      [](Group& group) { return std::exchange(group.await_abort()->voided, Voided::no); });
  def("is_broken", [](Group& group) { return group.lock()->phase == GroupState::Phase::broken; });
  def("is_accumulating", [](Group& group) {
    return group.lock()->any_reducer(std::mem_fn(&Reducer::is_accumulating));
  });
  def("share_memory", [](Group& group, SharedMemory memory) {
    const Group::Locked locked = group.lock_idle("bucketred.DDP(...)");
    group.run_collective(locked, [&] { locked->mesh.share_memory(std::move(memory)); });
  });

  // For one wrapper.
  def("output_hooks", [](Group& group, WrapperId id) {
    const Group::Locked locked = group.lock();
    return locked->find(id) ? locked->find(id)->output_hooks : nullptr;
  });
  def("is_ordered",
      [](Group& group, WrapperId id) { return group.lock()->require(id).is_ordered(); });
  def("set_route", [](Group& group, WrapperId id, Route route) {
    constexpr char kCall[] = "register_comm_hook()";
    group.lock_idle(kCall)->require(id, kCall).slot_table().set_route(route);
  });
  def("sync_values", [](Group& group, WrapperId id, int source, std::vector<int> slice_sources) {
    const Group::Locked locked = group.lock_idle("join()");
    Reducer& reducer = locked->require(id, "join()");
    group.run_collective(locked, [&] { reducer.sync_values(source, slice_sources); });
    if (locked->find(id)) reducer.notify(ModuleCallbacks::Event::values_synced);
  });
  def("last_arrived", [](Group& group, WrapperId id) {
    const Group::Locked locked = group.lock_idle("_get_local_used_map()");
    std::vector<std::string> names;
    for (const auto& slot : locked->require(id).slot_table().slots()) {
      if (slot->had_arrived) names.push_back(slot->name());
    }
    return names;
  });
  def("anticipate", [](Group& group, WrapperId id, const std::string& place,
                       const std::vector<at::Tensor>& parameters) {
    const Group::Locked locked = group.lock();
    if (Reducer* reducer = locked->find(id)) reducer->slot_table().anticipate(place, parameters);
  });
  def("set_payload", [](Group& group, WrapperId id, Section::Payload payload) {
    const Group::Locked locked = group.lock();
    if (Reducer* reducer = locked->find(id)) reducer->payload = payload;
  });
  def("merged_payload", [](Group& group, WrapperId id) {
    const Group::Locked locked = group.lock();
    return locked->find(id) ? locked->find(id)->merged_payload : Section::Payload{};
  });

  // For a ReplicateEngine. Under any other, a checkpoint has no history.
  def("habits", [](Group& group, WrapperId id) {
    const Group::Locked locked = group.lock_idle("bucketred.save()");
    auto* engine = dynamic_cast<ReplicateEngine*>(&locked->require(id).engine());
    return engine ? engine->save_history() : std::vector<int64_t>();
  });
  def("resume", [](Group& group, WrapperId id, const std::vector<int64_t>& history) {
    const Group::Locked locked = group.lock_idle("bucketred.load()");
    auto* engine = dynamic_cast<ReplicateEngine*>(&locked->require(id).engine());
    group.run_collective(locked, [&] {
      if (engine) engine->load_history(history);
    });
  });

  // For a ShardEngine.
  def("update", &update_weights);
  def("broadcast", &broadcast_weights);
  def("shards", [](Group& group, WrapperId id) {
    return ShardEngine::param_group(group.lock().state, id).shards;
  });
  // Its collectives are for the callbacks of `update` and `run_collective`.
  const auto transport_of = [](Group& group, WrapperId id) -> Transport& {
    return ShardEngine::param_group(group.lock().state, id).transport;
  };
  type.def("transport", transport_of, py::return_value_policy::reference, WithoutGil());
  def("run_collective",
      [](Group& group, const std::string& call, const std::function<void()>& action) {
        group.run_collective(group.lock_idle(call.c_str()), action);
      });
}

}  // namespace bucketred
