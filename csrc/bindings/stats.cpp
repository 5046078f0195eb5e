#include "bindings/python.h"

namespace bucketred {
namespace {

// In the order of their enums.
constexpr const char* kHabitNames[] = {"repeated", "late", "never", "sometimes", "unused"};
constexpr const char* kCauseNames[] = {"order", "disorder", "idle",      "used",
                                       "late",  "added",    "removed",   "changed",
                                       "route", "regroup",  "checkpoint"};
static_assert(std::size(kHabitNames) == static_cast<size_t>(Finding::Habit::unused) + 1);
static_assert(std::size(kCauseNames) == static_cast<size_t>(PlanCause::Kind::checkpoint) + 1);

py::dict to_dict(const Counts& counts) {
  py::dict dict;
  for (const auto& [name, field] : kCounters) dict[name] = counts.*field;
  return dict;
}

py::dict to_dict(const RoundRecord& round) {
  return py::dict("aborted"_a = round.aborted, "backward_seconds"_a = round.backward_seconds,
                  "check_seconds"_a = round.check_seconds,
                  "exposed_seconds"_a = round.exposed_seconds, **to_dict(round.counts));
}

py::dict to_dict(const Finding& finding) {
  py::dict parameters;
  for (const Finding::Parameter& each : finding.parameters) {
    py::dict counts("rounds"_a = each.rounds, "out_of"_a = each.out_of);
    if (finding.habit == Finding::Habit::repeated) counts["most_arrivals"] = each.most_arrivals;
    parameters[py::str(each.name)] = counts;
  }
  return py::dict("habit"_a = kHabitNames[static_cast<size_t>(finding.habit)],
                  "ranks"_a = finding.ranks, "parameters"_a = parameters);
}

py::dict to_dict(const Replan& replan) {
  py::list causes;
  for (const PlanCause& cause : replan.causes) {
    causes.append(py::dict("cause"_a = kCauseNames[static_cast<size_t>(cause.kind)],
                           "parameters"_a = cause.names, "count"_a = cause.count));
  }
  return py::dict("number"_a = replan.number, "round"_a = replan.round, "causes"_a = causes);
}

py::dict to_dict(const Waits::Comparison& waits) {
  return py::dict("first_round"_a = waits.first_round, "last_round"_a = waits.last_round,
                  "ranks"_a = waits.ranks, "seconds"_a = waits.seconds,
                  "empty_rounds"_a = waits.empty_rounds);
}

template <typename Items>
py::list to_dicts(const Items& items) {
  py::list list;
  for (const auto& item : items) list.append(to_dict(item));
  return list;
}

// It also answers for a wrapper that is closed, until that has left the group.
Stats read_stats(Group& group, WrapperId id, bool detail) {
  const py::gil_scoped_release release;
  const Group::Locked locked = group.await_abort();
  const auto found = locked->reducers.find(id);
  if (found == locked->reducers.end()) return {};
  const Reducer& reducer = *found->second;
  return dynamic_cast<Recorder&>(*reducer.observers().front()).stats(reducer.engine(), detail);
}

}  // namespace

py::dict stats_of(Group& group, WrapperId id, bool detail) {
  const Stats stats = read_stats(group, id, detail);
  py::dict dict("rounds"_a = stats.rounds, "aborted_rounds"_a = stats.aborted_rounds,
                "plans"_a = stats.engine.plans, "buckets"_a = stats.engine.buckets,
                "bucket_bytes"_a = stats.engine.bucket_bytes,
                "shared_memory"_a = stats.shared_memory, **to_dict(stats.totals.counts),
                "backward_seconds"_a = stats.totals.backward_seconds,
                "exposed_seconds"_a = stats.totals.exposed_seconds,
                "slowest_rank"_a = stats.waits.slowest_rank().value_or(-1),
                "recent"_a = to_dicts(stats.recent));
  if (!detail) return dict;
  return py::dict(**dict, "waits"_a = to_dict(stats.waits), "habits"_a = to_dicts(stats.findings),
                  "habits_as_of"_a = stats.findings_as_of, "replans"_a = to_dicts(stats.replans));
}

}  // namespace bucketred
