#pragma once

#include <map>
#include <span>

#include "monitor/socket.h"
#include "shard/share_server.h"

namespace bucketred {

// This rank's calls to the servers of one model. See [Note: reading alone]. It connects to each
// when it first needs it. It is used under the group's lock, and not again after a PeerLost.
class ShareClient {
 public:
  using Duration = std::chrono::milliseconds;

  // It takes the addresses of all ranks. `patience` is for offers, and `timeout` for any answer.
  ShareClient(std::shared_ptr<ServedShares> own, std::vector<ShareAddress> addresses, int rank,
              std::shared_ptr<AbortSignal> abort_signal, Duration patience, Duration timeout);

  ServedShares& own() const { return *own_; }

  // Whether all ranks will come to the negotiation `number`. If so, this one must post it.
  bool will_all_come(uint64_t number);

  // The shares of all ranks, end to end, ready on the current stream.
  at::Tensor fetch(const Unit& unit, size_t number);

 private:
  struct Reply {
    int rank;
    int socket;
    std::span<std::byte> rest;
  };

  // Returns the socket of the reply.
  int ask(int rank, monitor::Socket& socket, ShareRequest request);
  void receive(std::vector<Reply> replies);
  void await(std::span<pollfd> sockets, int rank);

  template <typename Packet>
  Packet receive_from(int rank, int socket);

  const std::shared_ptr<ServedShares> own_;
  const std::vector<ShareAddress> addresses_;
  const int rank_;
  const std::shared_ptr<AbortSignal> abort_signal_;
  const Duration patience_, timeout_;

  std::map<int, monitor::Socket> sockets_;  // By rank.
  monitor::Socket for_offers_;              // A verdict may come when nobody waits for it.
  uint64_t waited_for_ = 0;                 // The last negotiation for which it had a no.
  bool has_one_left_ = false;               // A rank has dropped the model, or is exiting.
};

}  // namespace bucketred
