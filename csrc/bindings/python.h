// Python objects behind the reducer's interfaces. Any thread may call these: they take the GIL.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "comm/communicator.h"
#include "comm/shm.h"
#include "diagnostics/recorder.h"
#include "replicate/hook_buckets.h"
#include "replicate/stock_hook.h"
#include "shard/shard_engine.h"

namespace bucketred {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

// These call methods of a wrapper's Python object, which they hold weakly: a reference from C++
// would hide any cycle through the user's module from the garbage collector.
std::unique_ptr<ModuleCallbacks> wrap_module(const py::object& reducer);
CommHook wrap_comm_hook(const py::object& reducer);
MakeShardedGrad wrap_make_grad(const py::object& reducer);

ProcessCallbacks& python_process();

// `communicators` is a bucketred._comm.communicators.Communicators.
std::unique_ptr<Transport> wrap_transport(const py::object& communicators,
                                          std::optional<SharedMemory> memory = std::nullopt);
Mesh wrap_mesh(const py::object& communicators, const py::object& connect_axis);
std::shared_ptr<Communicator> wrap_point_to_point(const py::object& communicators);

// `membership` is a bucketred._elastic.membership.Membership, which is closed with the result.
std::unique_ptr<MembershipCallbacks> wrap_membership(const py::object& membership);

// Calls `before_round` of an object that is held weakly.
std::function<JoinStatus()> wrap_join_sync(const py::object& caller);

// Hands a torch.distributed.GradBucket to the hook, and returns a torch.Future of its mean.
py::object submit_bucket(StockHook& hook, const py::object& bucket, bool is_uncounted);

void bind_group(py::module_& module);

// The parts beneath the reducer, for setting shared memory up, and for tests and benchmarks.
void bind_transport(py::module_& module);
void bind_kernels(py::module_& module);

void bind_monitor(py::module_& module);

// Stage 3.
void bind_unshard_cache(py::module_& module);

// Plain data: see docs/insight.md.
py::dict stats_to_dict(const Stats& stats, bool detail);

// The text and the ranks of each answer.
std::vector<std::pair<std::string, std::vector<int>>> to_pairs(std::vector<Answer> answers);

// Sets the Python exception of the error's kind.
void set_python_error(const Error& error);

}  // namespace bucketred
