#pragma once

#include <memory>
#include <unordered_map>
#include <unordered_set>

#include "core/control_channel.h"
#include "core/roster.h"
#include "reducer/slot.h"

namespace bucketred {

// The tensors of one module on this rank, a Slot for each, and where they stand in the roster of
// all ranks. It is used under the group's lock.
class SlotTable {
 public:
  SlotTable(std::unique_ptr<ModuleCallbacks> callbacks, Slot::OnArrival on_arrival);

  // Catches up with the module. A parameter that no longer fits the roster loses its place there
  // until the next `adopt`.
  void refresh();

  // Catches up with the buffers alone, which a checkpoint's second forward may have replaced.
  void refresh_buffers();

  // Reports the arrivals of parameters that the next `refresh` will find, so that a backward
  // through those alone starts a round. They replace any that were announced for the same `place`.
  void anticipate(const std::string& place, const std::vector<at::Tensor>& parameters);

  // The next `refresh` finds the parameters changed by it, so the ranks check that they agree.
  void set_route(Route route) { route_ = route; }
  const Route& route() const { return route_; }

  bool changed() const { return changed_; }
  bool parameters_changed() const { return parameters_changed_; }

  // Draws up a new roster with the other ranks, or throws on all of them. Collective. A tensor that
  // is lazy here and not elsewhere gets its shape, and with it perhaps a place in the old roster.
  Roster negotiate(ControlChannel& channel);
  void adopt(Roster roster);

  // Leaves an empty roster, so that the next round draws it up anew.
  void forget_roster();

  // Call when fresh tensors have their values.
  void mark_synced();

  // Lets go of the module. The roster stays.
  void close();

  const Roster& roster() const { return roster_; }
  uint64_t roster_version() const { return roster_version_; }
  Slot* parameter(Index index) const { return parameters_[index]; }  // Null if it does not fit.
  const std::vector<Slot*>& parameters() const { return parameters_; }
  Slot& buffer(size_t number) const { return *buffers_[number]; }
  const std::vector<std::shared_ptr<Slot>>& slots() const { return slots_; }

  ModuleCallbacks* callbacks() const { return callbacks_.get(); }  // Null once closed.
  bool communicates() const { return communicates_; }
  bool has_sharded() const { return has_sharded_; }

 private:
  std::shared_ptr<Slot> make_slot(NamedTensor entry) const;
  void relist(Listing listing);
  bool inspect();
  void match_roster();

  std::unique_ptr<ModuleCallbacks> callbacks_;
  std::shared_ptr<const Slot::OnArrival> on_arrival_;
  std::vector<std::shared_ptr<Slot>> slots_;
  std::unordered_map<std::string, std::vector<std::shared_ptr<Slot>>> anticipated_;
  std::optional<Listing> unread_;  // Scanned in the middle of a round.
  Route route_;
  bool communicates_ = false;
  bool has_sharded_ = false;
  bool changed_ = true;
  bool parameters_changed_ = true;

  Roster roster_;
  uint64_t roster_version_ = 0;
  std::vector<Slot*> parameters_, buffers_;

  // Buffers that have ever differed between ranks. Equal shapes later on are a coincidence.
  std::unordered_set<std::string> caches_;
};

}  // namespace bucketred
