#pragma once

#include "comm/elastic_transport.h"
#include "reducer/round.h"

namespace bucketred {

// Runs a group's collective calls so that each takes effect on all ranks that go on, or on none.
// See [Note: regrouping]. It is called under the group's lock.
class Transactions {
 public:
  // The parts of the group that ranks agree on. They must outlive it.
  struct Agreements {
    Wrappers& wrappers;
    Schedule& schedule;
    Notices& notices;
    WrapperId& next_id;
  };

  Transactions(std::unique_ptr<Membership> membership, Agreements agreements)
      : membership_(std::move(membership)), agreements_(agreements) {}

  std::shared_ptr<Transport> transport() const { return relay_; }

  // Calls `attempt` until it stands, once in each generation. An agreed error is a result like any
  // other.
  void run(c10::function_ref<void()> attempt, bool trains);

  // Throws if too few ranks are left to train.
  void check_quorum() const;

 private:
  void connect();
  void vote();
  void undo();

  const std::unique_ptr<Membership> membership_;
  const Agreements agreements_;
  const std::shared_ptr<ElasticTransport> relay_ = std::make_shared<ElasticTransport>();
  bool is_connected_ = false;
  std::string shortage_;
};

}  // namespace bucketred
