#pragma once

#include <c10/util/FunctionRef.h>

#include "comm/elastic_transport.h"

namespace bucketred {

struct GroupState;

// Which ranks a group needs. Every collective call of the group runs through it, under the group's
// lock. This class is the trivial rule: all ranks are required, and a loss ends the group.
class Membership {
 public:
  virtual ~Membership() = default;

  virtual bool survives_loss() const { return false; }

  // Throws if too few ranks are left to train.
  virtual void check_quorum() const {}

  // Runs a collective call. `trains` is whether it needs a quorum.
  virtual void run(GroupState&, c10::function_ref<void()> attempt, bool /*trains*/) { attempt(); }
};

// The protocol by which ranks agree on their next generation. Python runs it: see
// [Note: regrouping].
class MembershipCallbacks {
 public:
  struct Verdict {
    bool stands;           // The call under way has completed on all ranks that go on.
    std::string shortage;  // If too few ranks are left, what to tell the user.
  };

  virtual ~MembershipCallbacks() = default;

  // Collective over the newest generation. Throws a PeerLost when that is over.
  virtual Generation connect() = 0;

  // This rank has the whole result of the call. Throws a PeerLost when the generation is over.
  virtual void hold() = 0;

  virtual void commit() = 0;

  // Ends the generation, and waits for the next. Throws a PeerLost if this rank is not in it.
  virtual Verdict recover(const std::string& reason, double seconds_waited) = 0;
};

// The rule for `min_ranks`: each call is a transaction, which takes effect on all ranks that go on,
// or on none. Such a group takes neither `shared_memory` nor sharded wrappers.
class ElasticMembership final : public Membership {
 public:
  ElasticMembership(std::unique_ptr<MembershipCallbacks> protocol,
                    std::shared_ptr<ElasticTransport> transport)
      : protocol_(std::move(protocol)), transport_(std::move(transport)) {}

  bool survives_loss() const override { return true; }
  void check_quorum() const override;

  // Calls `attempt` once in each generation, until it stands. An Error that all ranks throw is a
  // result like any other.
  void run(GroupState& group, c10::function_ref<void()> attempt, bool trains) override;

 private:
  void connect(GroupState& group);
  void vote();
  void undo(GroupState& group);

  const std::unique_ptr<MembershipCallbacks> protocol_;
  const std::shared_ptr<ElasticTransport> transport_;  // The group's.
  bool is_connected_ = false;
  std::string shortage_;
};

}  // namespace bucketred
