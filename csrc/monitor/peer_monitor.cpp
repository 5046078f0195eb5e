#include "monitor/peer_monitor.h"

#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

namespace bucketred::monitor {
namespace {

using Kind = Message::Kind;

constexpr Seconds kTick(0.02);
constexpr Seconds kHelloTimeout(60);
constexpr std::chrono::seconds kQueryTimeout(2);

struct StatusPacket {
  Message header;  // Its detail is the size of the snapshot.
  RankStatus::Snapshot snapshot;
};

// Nothing while the reply is incomplete. Heartbeats and broadcasts may come ahead of it.
std::optional<StatusReply> read_reply(Connection& connection, bool is_ready) {
  if (const int error = connection.advance(is_ready)) {
    return is_reset(error) ? NoReply::gone : NoReply::unreachable;
  }
  std::optional<Message> header;
  while ((header = connection.peek<Message>()) && header->kind < Kind::status) {
    connection.pop(sizeof(Message));
  }
  if (!header) return std::nullopt;
  if (header->kind != Kind::status || header->detail != sizeof(RankStatus::Snapshot)) {
    return NoReply::unreachable;
  }
  const auto packet = connection.peek<StatusPacket>();
  if (!packet) return std::nullopt;
  if (packet->snapshot.activity > RankStatus::Activity::comm_hook) return NoReply::unreachable;
  return packet->snapshot;
}

}  // namespace

PeerMonitor::PeerMonitor(uint64_t secret, uint64_t token, std::optional<Seconds> timeout)
    : secret_(secret),
      token_(token),
      timeout_(timeout),
      process_id_(getpid()),
      thread_(std::make_unique<std::thread>([this] { run(); })) {}

void PeerMonitor::check_listening() const {
  if (listener_) return;
  throw std::system_error(listener_.error(), std::generic_category(),
                          "opening a port for heartbeats");
}

void PeerMonitor::watch(const std::map<uint64_t, std::string>& addresses) {
  const std::lock_guard lock(mutex_);
  if (is_closing_) return;
  const auto is_dropped = [&](uint64_t token) {
    return watched_.contains(token) && !addresses.contains(token);
  };
  for (Peer& peer : peers_) peer.is_closed |= peer.token && is_dropped(*peer.token);
  std::erase_if(watched_, [&](uint64_t token) { return !addresses.contains(token); });
  for (const auto& [token, address] : addresses) {
    if (!watched_.insert(token).second) continue;
    peers_.push_back({{Socket::connect(address), /*is_connected=*/false}, token, true});
    peers_.back().connection.send(Message{Kind::hello, 0, token_, secret_});
  }
  wake();
}

void PeerMonitor::broadcast(const Message& message) {
  if (getpid() != process_id_) return;
  const std::lock_guard lock(mutex_);
  if (is_closing_) return;
  accept_callers();
  for (Peer& peer : peers_) {
    if (!peer.is_closed) peer.connection.send(message);
  }
  wake();
}

void PeerMonitor::set_handler(Handler handler) {
  const std::lock_guard lock(mutex_);
  handler_ = std::move(handler);
  if (!is_closing_) wake();
}

PeerMonitor::Events PeerMonitor::take_events(Seconds timeout) {
  std::unique_lock lock(mutex_);
  has_events_.wait_for(lock, timeout, [&] { return !events_.empty(); });
  return std::exchange(events_, {});
}

void PeerMonitor::post(const Message& event) {
  if (getpid() != process_id_) return;
  const std::lock_guard lock(mutex_);
  events_.push_back(event);
  has_events_.notify_all();
}

void PeerMonitor::close() {
  if (getpid() != process_id_) return void(thread_.release());  // It is the parent's.
  std::call_once(closed_, [this] {
    {
      const std::lock_guard lock(mutex_);
      is_closing_ = true;
      wake();
    }
    thread_->join();
    peers_.clear();
    listener_ = Socket();
    wakeup_ = Socket();
  });
}

void PeerMonitor::wake() const { eventfd_write(wakeup_.get(), 1); }

void PeerMonitor::run() {
  sigset_t all;
  sigfillset(&all);
  for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);  // For faulthandler.
  pthread_sigmask(SIG_BLOCK, &all, nullptr);

  std::optional<Seconds> heartbeat_interval;
  if (timeout_) heartbeat_interval = std::clamp(*timeout_ / 8, Seconds(0.005), Seconds(1));
  bool is_ticking = false, can_accept = true;
  Clock::time_point last_pass = Clock::now(), last_heartbeat;
  std::unique_lock lock(mutex_);
  while (!is_closing_) {
    std::vector<pollfd> polled{{wakeup_.get(), POLLIN, 0},
                               {can_accept ? listener_.get() : -1, POLLIN, 0}};
    std::optional<Seconds> sleep = heartbeat_interval;
    const auto shorten = [&](Seconds most) { sleep = std::min(sleep.value_or(most), most); };
    for (const Peer& peer : peers_) {
      polled.push_back(peer.connection.poll_entry());
      if (!peer.token) shorten(Seconds(1));
    }
    if (is_ticking || !can_accept || !wakeup_) shorten(kTick);
    lock.unlock();
    poll(polled.data(), polled.size(), sleep ? static_cast<int>(sleep->count() * 1000) + 1 : -1);
    lock.lock();

    // Time for which this process was suspended does not count.
    const Clock::time_point now = Clock::now();
    const Seconds elapsed = std::min<Seconds>(now - last_pass, 2 * sleep.value_or(Seconds()));
    last_pass = now;
    eventfd_t wakeups;
    eventfd_read(wakeup_.get(), &wakeups);
    can_accept = accept_callers();
    const bool sends_heartbeats = timeout_ && now - last_heartbeat >= *heartbeat_interval / 2;
    if (sends_heartbeats) last_heartbeat = now;

    // Only this thread removes peers, so those that it polled still come first.
    Events losses;
    size_t number = 2;
    for (Peer& peer : peers_) {
      Connection& connection = peer.connection;
      const bool is_new = number >= polled.size();
      const bool is_ready = is_new ? connection.is_connected() : polled[number++].revents != 0;
      if (peer.is_closed) continue;
      if (!is_new) peer.silence += elapsed;
      if (const int error = connection.advance(is_ready)) lose(peer, error, losses);
      read_messages(peer);
      if (peer.is_watched && timeout_ && peer.silence > *timeout_) lose(peer, ETIMEDOUT, losses);
      peer.is_closed |= !peer.token && peer.silence > kHelloTimeout;
      if (sends_heartbeats && !peer.is_closed && !peer.is_watched && !connection.has_unsent()) {
        connection.send(Message{Kind::heartbeat});
      }
    }
    std::erase_if(peers_, [](const Peer& peer) { return peer.is_closed; });

    // Losses go last: a peer may have said goodbye on one connection, and closed another.
    events_.insert(events_.end(), losses.begin(), losses.end());
    if (handler_) {
      const Events events = std::exchange(events_, {});
      lock.unlock();
      is_ticking = handler_(events, is_ticking ? elapsed : Seconds());
      lock.lock();
    } else if (!events_.empty()) {
      has_events_.notify_all();
    }
  }
}

// Returns false if descriptors have run out.
bool PeerMonitor::accept_callers() {
  while (listener_) {
    Socket socket = listener_.accept();
    if (!socket) return socket.error() == EAGAIN || socket.error() == ECONNABORTED;
    peers_.push_back({{std::move(socket), /*is_connected=*/true}, std::nullopt, false});
  }
  return true;
}

void PeerMonitor::read_messages(Peer& peer) {
  std::optional<Message> message;
  while (!peer.is_closed && (message = peer.connection.peek<Message>())) {
    peer.connection.pop(sizeof(Message));
    peer.silence = {};
    if (!peer.token && message->kind == Kind::status_query && message->value == secret_) {
      const Message header{Kind::status, sizeof(RankStatus::Snapshot)};
      peer.connection.send(StatusPacket{header, rank_status_->snapshot()});
    } else if (!peer.token) {
      peer.is_closed = message->kind != Kind::hello || message->value != secret_;
      peer.token = message->token;
    } else if (message->kind > Kind::heartbeat && message->kind < Kind::status_query) {
      events_.push_back(*message);
    }
  }
}

void PeerMonitor::lose(Peer& peer, int error, Events& losses) {
  if (std::exchange(peer.is_closed, true) || !peer.is_watched) return;
  const bool is_refused = !peer.connection.is_connected() && error != ETIMEDOUT;
  const Kind kind = is_reset(error) ? Kind::peer_closed : Kind::peer_silent;
  losses.push_back({is_refused ? Kind::peer_refused : kind, 0, *peer.token});
}

std::map<int, StatusReply> query_status(const std::map<int, std::string>& addresses,
                                        uint64_t secret) {
  const Clock::time_point deadline = Clock::now() + kQueryTimeout;
  std::map<int, StatusReply> replies;
  std::map<int, Connection> pending;
  for (const auto& [rank, address] : addresses) {
    replies[rank] = NoReply::silent;
    pending.try_emplace(rank, Socket::connect(address), /*is_connected=*/false);
    pending.at(rank).send(Message{.kind = Kind::status_query, .value = secret});
  }
  std::vector<pollfd> polled(pending.size());  // The first pass finds those without a socket.
  for (;;) {
    auto entry = polled.begin();
    for (auto each = pending.begin(); each != pending.end(); ++entry) {
      const std::optional<StatusReply> reply = read_reply(each->second, entry->revents != 0);
      if (reply) replies[each->first] = *reply;
      each = reply ? pending.erase(each) : std::next(each);
    }
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (pending.empty() || left.count() <= 0) return replies;
    polled.clear();
    for (const auto& [rank, connection] : pending) polled.push_back(connection.poll_entry());
    poll(polled.data(), polled.size(), static_cast<int>(left.count()));
  }
}

}  // namespace bucketred::monitor
