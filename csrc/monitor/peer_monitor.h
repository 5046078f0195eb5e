#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <variant>
#include <vector>

#include "monitor/rank_status.h"
#include "monitor/socket.h"

namespace bucketred::monitor {

// The wire format of peer monitors.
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

// Reports lost peers and their messages, beside the data path, and answers `query_status`. The
// membership rule says whom it watches and what a loss means: AbortOnLoss where all ranks are
// required, and Python's regrouping with min_ranks. It has a thread of its own, and any may use it.
//
// [Note: heartbeats]
// To watch a process is to hold a TCP connection to it, which the kernel closes however that
// process ends. A frozen or cut-off one closes nothing, so with a timeout each monitor also sends
// heartbeats to its watchers. Its thread needs no GIL and waits for nothing, so a slow rank is not
// taken for a lost one. Silence counts only while that thread runs: a job that is suspended as a
// whole, and then resumed, has lost nobody.
class PeerMonitor {
 public:
  using Events = std::vector<Message>;  // Messages from peers, and the kinds that report a loss.

  // Runs on the monitor's thread, and may call `broadcast`. It returns whether to be called again
  // soon, and is then told the time that has passed.
  using Handler = std::function<bool(const Events&, Seconds elapsed)>;

  // A caller that does not begin with the secret is ignored.
  PeerMonitor(uint64_t secret, uint64_t token, std::optional<Seconds> timeout);
  ~PeerMonitor() { close(); }

  uint64_t token() const { return token_; }
  const std::shared_ptr<RankStatus>& rank_status() const { return rank_status_; }

  // "none" if no port could be opened, for which `check_listening` throws a std::system_error.
  const std::string& address() const { return address_; }
  void check_listening() const;

  // Replaces the watched peers, by token. One that is dropped loses its connection to us too.
  void watch(const std::map<uint64_t, std::string>& addresses);

  // To all that it watches, and all that watch it. It never blocks.
  void broadcast(const Message& message);

  // Events go to the handler, which may be set once and must last until `close`. Without one they
  // wait for `take_events`, which returns as soon as there are any. `post` adds a local one.
  void set_handler(Handler handler);
  Events take_events(Seconds timeout);
  void post(const Message& event);

  // Ends the thread and all connections. The handler must not call it.
  void close();

 private:
  struct Peer {
    Connection connection;
    std::optional<uint64_t> token;  // Unknown for a caller, until its hello.
    bool is_watched;
    Seconds silence = {};
    bool is_closed = false;
  };

  void run();
  bool accept_callers();
  void read_messages(Peer& peer);
  static void lose(Peer& peer, int error, Events& losses);
  void wake() const;

  const uint64_t secret_, token_;
  const std::optional<Seconds> timeout_;
  const int process_id_;
  const std::shared_ptr<RankStatus> rank_status_ = std::make_shared<RankStatus>();
  Socket listener_ = Socket::listen(), wakeup_ = Socket::event();
  const std::string address_ = listener_ ? listener_.address() : "none";

  std::mutex mutex_;
  std::list<Peer> peers_;
  std::set<uint64_t> watched_;  // Also those that are lost.
  Handler handler_;
  Events events_;
  std::condition_variable has_events_;
  bool is_closing_ = false;
  std::once_flag closed_;
  std::unique_ptr<std::thread> thread_;
};

enum class NoReply { silent, gone, unreachable };
using StatusReply = std::variant<NoReply, RankStatus::Snapshot>;

// Asks the peer monitors at these addresses, by rank, for their rank's status. All are asked at
// once, so frozen ranks cost one timeout between them. Any thread of any process may call it.
std::map<int, StatusReply> query_status(const std::map<int, std::string>& addresses,
                                        uint64_t secret);

}  // namespace bucketred::monitor
