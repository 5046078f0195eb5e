#pragma once

#include <map>

#include "comm/shm.h"
#include "core/placement.h"

namespace bucketred {

// A group's transports, by axis. It is used under the group's lock, and each round launches on all
// ranks before it does on any other axis, and on those in ascending order. So all of a group's
// communicators share one launch order.
class Mesh {
 public:
  // Collective over the ranks of the axis.
  using Connect = std::function<std::shared_ptr<Transport>(const Axis&, bool shared_memory)>;

  // Without `connect`, it has no axis but that of all ranks.
  explicit Mesh(std::shared_ptr<Transport> all_ranks, Connect connect = nullptr)
      : transports_{{{kAllRanks, false}, std::move(all_ranks)}}, connect_(std::move(connect)) {}

  bool can_connect() const { return connect_ != nullptr; }

  // Collective, and at most once. From then on the control channel goes through `memory`.
  void share_memory(SharedMemory memory) {
    transports_[{kAllRanks, true}] = make_shm_transport(std::move(memory), control());
  }

  // The transport of all ranks whose channel carries the ledger.
  const std::shared_ptr<Transport>& control() const {
    return transports_.at({kAllRanks, transports_.contains({kAllRanks, true})});
  }

  // The first call for an axis of some ranks connects it, and is collective over them.
  Transport& transport(const Axis& axis, bool shared_memory) {
    if (axis != kAllRanks && !transports_.contains({axis, shared_memory})) {
      transports_[{axis, shared_memory}] = connect_(axis, shared_memory);
    }
    return *transports_.at({axis, shared_memory});
  }

  // See Transport::abort. All axes have one abort signal.
  void abort() { transports_.at({kAllRanks, false})->abort(); }

  // Closes the communicators, which is what tells the ranks that wait for this one.
  void close() {
    transports_.clear();
    connect_ = nullptr;
  }

 private:
  // The flag says whether it goes through shared memory where the ranks can.
  std::map<std::pair<Axis, bool>, std::shared_ptr<Transport>> transports_;
  Connect connect_;
};

}  // namespace bucketred
