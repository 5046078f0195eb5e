#pragma once

#include "monitor/abort_signal.h"
#include "monitor/peer_monitor.h"

namespace bucketred::monitor {

// The membership rule "all ranks are required": an abort signal that fires when the monitor reports
// a loss, and names the lost rank. Gloo cannot do that: only a dead rank's neighbours in a
// collective notice, and none can say who it was. Any thread may use it.
//
// Each rank watches log2 N peers, and forwards any loss that it hears of. A rank may end as soon as
// it has done its part, while others still finish. So one that leaves in good order says how many
// control exchanges it has entered, and the others abort only when they begin a later one. After a
// death they abort in 0.4 s.
class AbortOnLoss final : public AbortSignal {
 public:
  // The monitor's token is its rank.
  explicit AbortOnLoss(std::shared_ptr<PeerMonitor> monitor);
  ~AbortOnLoss() override;

  // Takes the addresses of all ranks, and watches those at a distance of 1, 2, 4 and so on.
  void watch(const std::vector<std::string>& addresses);

  void begin_exchange() override;
  std::string describe_loss() override;
  std::string advice() override;
  void give_up() override;

  // Says goodbye, and closes the monitor. The end of the process does that too.
  void leave();
  static void leave_all();

 private:
  // In order of severity. A more severe loss replaces the one that is known.
  enum class Cause : uint32_t { left, failed, silent, died };

  struct Loss {
    Cause cause;
    uint64_t rank;

    // Only a rank that leaves in good order gives these. See RankStatus::note_dropped.
    uint64_t exchanges = 0;
    uint32_t dropped = 0;

    Message encode(Message::Kind kind) const;
    std::string describe() const;
  };

  void handle(const Message& event);
  void record(const Loss& loss);

  // Returns whether the grace period after a death is still running.
  bool abort_if_due(Seconds elapsed);

  const std::shared_ptr<PeerMonitor> monitor_;
  const uint64_t rank_;
  const int process_id_;
  std::set<uint64_t> departed_;  // Peers that have said goodbye. Only for the monitor's thread.

  std::mutex mutex_;
  std::condition_variable recorded_;
  std::optional<Loss> loss_;
  uint64_t exchanges_ = 0;
  Seconds since_loss_ = {};
  bool has_left_ = false;
};

}  // namespace bucketred::monitor
