#pragma once

#include <map>

#include "comm/mesh.h"
#include "reducer/engine.h"

namespace bucketred {

// The parameters that an inner FSDP wrapper or a DTensor has cut. Each slice is averaged over the
// ranks that hold the same one, if there are any, and over no others. Their gradients are final
// only when backward is over, so they follow the engine's. It is used under the group's lock.
//
// The collective methods are for all ranks of the group. They do nothing if no slice has replicas,
// and leave a lack of memory on any rank in the context's MemoryCheck.
class InnerSlices {
 public:
  InnerSlices(const EngineContext& context, Mesh& mesh) : context_(context), mesh_(mesh) {}

  // Looks at the module, if this rank has replicas. Returns whether `place` is due.
  bool refresh();

  // Finds each slice's placement. Collective. Where replicas differ, it throws on all ranks.
  void place(bool is_start);

  // Replaces each gradient that any replica has with their mean. Collective.
  void reduce();

  // Follows `place` or `refresh`, and any `reduce`. Gives each slice the value of its first replica
  // in `sources`. Without one there, only new slices take a value: the lowest replica's.
  // Collective.
  void sync_values(std::span<const int> sources = {});

  // Lets go of the module's memory.
  void end_round() { slots_.clear(); }

 private:
  void list();
  Transport& transport(const ReplicaSet& set);
  void fetch_gradients();
  std::vector<Index> find_used(const ReplicaSet& set);
  void make_gradients_writable(const ReplicaSet& set, const std::vector<Index>& used);

  const EngineContext& context_;
  Mesh& mesh_;
  std::vector<ReplicaSet> sets_;  // This rank's, in launch order.
  bool has_any_sets_ = false;     // On any rank.
  bool is_sync_due_ = false;      // A round has been voided between `place` and `sync_values`.

  // By name. A slot's tensor and gradient are plain aliases of the slice's.
  std::map<std::string, Slot> slots_;
  std::map<std::string, Descriptor> listed_, synced_;
};

}  // namespace bucketred
