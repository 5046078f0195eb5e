// The wire format of peer monitors, and a buffered connection that carries it.
#pragma once

#include <poll.h>

#include <cstring>
#include <optional>
#include <utility>

#include "monitor/rank_status.h"
#include "monitor/socket.h"

namespace bucketred::monitor {

struct Message {
  enum class Kind : uint32_t {
    hello,  // The first on a connection. `value` is the job's secret.
    heartbeat,

    // For the membership rules: two for AbortOnLoss, and two for regrouping.
    goodbye,
    loss_report,
    regroup,  // `value` is the number of the generation that is over.
    join_request,

    status_query = 0x100,  // In place of a hello, from a caller that only wants a StatusPacket.
    status,

    // Never sent: a monitor reports with these that it has lost the peer of `token`.
    peer_closed,
    peer_refused,  // It was never reached.
    peer_silent,
  };

  Kind kind;
  uint32_t detail = 0;
  uint64_t token = 0;  // Identifies a process: its rank, or with min_ranks a random number.
  uint64_t value = 0;
};

struct StatusPacket {
  Message header;  // Its detail is the size of the snapshot.
  RankStatus::Snapshot snapshot;
};

// It never blocks. One thread at a time may use it.
class Connection {
 public:
  Connection(Socket socket, bool is_connected)
      : socket_(std::move(socket)), is_connected_(is_connected) {}

  bool is_connected() const { return is_connected_; }
  bool has_unsent() const { return !outbox_.empty(); }
  pollfd poll_entry() const;

  // Finishes connecting, reads if poll() found it ready, and writes. Returns an errno, or 0.
  int advance(bool is_ready);

  // The packet is dropped if the peer has long read nothing. A failure shows in `advance`.
  template <typename Packet>
  void send(const Packet& packet) {
    if (outbox_.size() >= kLongestOutbox) return;
    outbox_.append(reinterpret_cast<const char*>(&packet), sizeof(packet));
    flush();
  }

  // The next packet, if all of it has been read.
  template <typename Packet>
  std::optional<Packet> peek() const {
    if (inbox_.size() < sizeof(Packet)) return std::nullopt;
    Packet packet;
    std::memcpy(&packet, inbox_.data(), sizeof(packet));
    return packet;
  }
  void pop_message() { inbox_.erase(0, sizeof(Message)); }

 private:
  static constexpr size_t kLongestOutbox = 1 << 16;

  void flush();

  Socket socket_;
  bool is_connected_;
  std::string outbox_, inbox_;
};

// Whether this errno says that the peer's host is there, and its socket is not.
bool is_reset(int error);

}  // namespace bucketred::monitor
