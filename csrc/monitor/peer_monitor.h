#pragma once

#include <condition_variable>

#include "monitor/abort_signal.h"
#include "monitor/heartbeat_links.h"

namespace bucketred::monitor {

// The abort signal of a group that cannot go on without a rank. On Gloo, only a dead rank's
// neighbours in a collective notice, and none can say who it was.
//
// Each rank watches those at a distance of 1, 2, 4 and so on, and passes news on to all its lines,
// so it takes a logarithm of the ranks in lines and in hops. A rank may end as soon as it has done
// its part, while others still finish. So one that leaves in good order says how many exchanges it
// has entered, and after a death the others get a moment.
class PeerMonitor final : public AbortSignal, private HeartbeatLinks::Listener {
 public:
  PeerMonitor(uint64_t secret, int rank, int size, std::optional<Seconds> timeout);
  ~PeerMonitor() override;

  const std::string& address() const { return lines_->address(); }
  std::vector<int> neighbours() const;
  void watch(const std::map<uint64_t, std::string>& addresses) { lines_->watch(addresses); }

  void begin_exchange() override;
  std::string blame() override;
  std::string advice() override;
  void give_up() override;

  // Says goodbye, and ends its thread. The end of the process does that too.
  void leave();

 private:
  // Graver ones come later, and take the place of others.
  enum class Fate : uint32_t { left, failed, silent, died };

  struct Loss {
    Fate fate;
    uint64_t rank;
    uint64_t exchanges;
    uint32_t dropped = 0;  // See Forwards. Only a rank that leaves in good order says.

    // The fate and that count share a message's detail.
    static Loss of(const Message& message);
    Message as(uint32_t kind) const;
  };

  void on_loss(uint64_t rank, HeartbeatLinks::Cause cause) override;
  void on_message(const Message& message) override;
  std::string answer() override { return rank_status()->tell(); }
  bool on_tick(Seconds passed) override;

  void learn(const Loss& loss);
  std::string describe(const Loss& loss) const;

  const int rank_, size_, process_id_;

  std::mutex mutex_;
  std::condition_variable learned_;
  std::optional<Loss> loss_;
  std::set<uint64_t> departed_;  // Neighbours whose line is to close.
  uint64_t exchanges_ = 0;
  Seconds since_loss_ = {};
  bool has_left_ = false;
  std::unique_ptr<HeartbeatLinks> lines_;
};

}  // namespace bucketred::monitor
