#include "shard/share_server.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <random>
#include <thread>

#include "monitor/abort_on_loss.h"

namespace bucketred {

struct ServedShares::Entry {
  const Units units;
  std::unordered_map<c10::Device, c10::Stream> streams = {};
  std::vector<ShareAddress> addresses = {};  // By rank.
  std::weak_ptr<AbortSignal> abort_signal = {};
  std::atomic<uint64_t> turn = 0;
  std::atomic<bool> is_closed = false;  // This rank reads no more.
  bool awaits_others = false;           // Only for the server's thread.
};

namespace {

// One for each process. Its thread runs while it has shares.
class ShareServer {
 public:
  using Entry = ServedShares::Entry;

  // Never destroyed: its thread may outlive static destructors. A forked child starts afresh.
  static ShareServer& instance() {
    static ShareServer* current = [] {
      pthread_atfork(nullptr, nullptr, [] { current = new ShareServer; });
      return new ShareServer;
    }();
    return *current;
  }

  ShareAddress add(const std::shared_ptr<Entry>& entry) {
    const std::lock_guard lock(mutex_);
    for (const Unit& unit : entry->units) {
      if (!unit.device.is_cpu()) entry->streams.emplace(unit.device, prepare(unit.device));
    }
    if (!listener_) {
      monitor::Socket listener = monitor::Socket::listen();
      wakeup_ = monitor::Socket::event();
      TORCH_CHECK(listener && wakeup_, std::strerror((listener ? wakeup_ : listener).error()));
      std::thread([this] { run(); }).detach();
      listener_ = std::move(listener);
    }
    std::random_device random;
    const uint64_t token = uint64_t{random()} << 32 | random();
    entries_[token] = entry;
    return {listener_.address(), token};
  }

  // After the loss of a rank, nobody can read the model, and the others may never answer.
  void close(uint64_t token) {
    const std::shared_ptr<Entry> entry = find(token);
    if (!entry) return;
    const std::shared_ptr<AbortSignal> signal = entry->abort_signal.lock();
    if (entry->addresses.empty() || (signal && signal->is_aborted())) return release(token);
    const std::lock_guard lock(mutex_);
    entry->is_closed = true;
    wake();
  }

  void release(uint64_t token) {
    std::shared_ptr<Entry> freed;  // After the lock: that may need the GIL.
    const std::lock_guard lock(mutex_);
    if (auto node = entries_.extract(token)) freed = std::move(node.mapped());
    if (python_exits_) std::ignore = new std::shared_ptr<Entry>(freed);
    wake();
    changed_.notify_all();
  }

  void note_python_exits() { python_exits_ = true; }

  void finish(bool has_failed) {
    if (tokens().empty()) return;
    if (!has_failed) monitor::AbortOnLoss::leave_all();
    for (uint64_t token : tokens()) has_failed ? release(token) : close(token);
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return entries_.empty(); });
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Kind = ShareRequest::Kind;

  static constexpr int64_t kBufferBytes = 4 << 20;

  struct Link {
    monitor::Connection connection;
    std::optional<ShareRequest> request = {};  // It has no answer yet.
    Clock::time_point deadline = {};           // Of an offer.
    std::optional<uint64_t> holds = {};        // It is our own call, for which these shares stay.
    bool is_over = false;
  };

  // NCCL's streams come from torch's pools of the lowest and the highest priority. This is from
  // neither, so it cannot be one that stands in a barrier.
  c10::Stream prepare(c10::Device device) {
    const c10::InferenceMode normal_tensors(false);
    if (!buffer_.defined()) {
      buffer_ = at::empty({kBufferBytes}, at::TensorOptions(at::kByte).pinned_memory(true));
    }
    if (!streams_.contains(device)) {
      streams_.emplace(device, c10::impl::VirtualGuardImpl(device.type()).getNewStream(device, -1));
    }
    return streams_.at(device);
  }

  void wake() const {
    if (listener_) eventfd_write(wakeup_.get(), 1);
  }

  std::shared_ptr<Entry> find(uint64_t token) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(token);
    return found == entries_.end() ? nullptr : found->second;
  }

  std::vector<uint64_t> tokens() {
    std::vector<uint64_t> all;
    const std::lock_guard lock(mutex_);
    for (const auto& each : entries_) all.push_back(each.first);
    return all;
  }

  bool stop_if_idle() {
    const std::lock_guard lock(mutex_);
    if (entries_.empty()) listener_ = {}, wakeup_ = {};
    return entries_.empty();
  }

  void run() {
    std::list<Link> links;
    for (int timeout = 0; !stop_if_idle();) {
      std::vector<pollfd> polled{{listener_.get(), POLLIN, 0}, {wakeup_.get(), POLLIN, 0}};
      for (const Link& link : links) polled.push_back(link.connection.poll_entry());
      poll(polled.data(), polled.size(), timeout);
      eventfd_t count;
      if (polled[1].revents) eventfd_read(wakeup_.get(), &count);
      for (size_t at = 2; Link& link : links) read_requests(link, polled[at++].revents != 0);
      if (polled[0].revents) accept_callers(links);
      std::erase_if(links, [](const Link& link) { return link.is_over; });
      for (uint64_t token : tokens()) release_when_unwanted(token, links);
      std::erase_if(links, [&](const Link& link) { return is_due_to_hang_up(link); });
      timeout = answer_offers(links);
    }
  }

  void accept_callers(std::list<Link>& links) {
    const size_t before = links.size();
    while (monitor::Socket socket = listener_.accept()) {
      links.push_back({monitor::Connection(std::move(socket), /*is_connected=*/true)});
    }
    if (links.size() == before) usleep(10'000);  // Descriptors have run out.
  }

  void read_requests(Link& link, bool is_ready) {
    link.is_over = link.connection.advance(is_ready) != 0;
    while (const auto request = link.connection.peek<ShareRequest>()) {
      link.connection.pop(sizeof(ShareRequest));
      const std::shared_ptr<Entry> entry = find(request->token);
      if ((link.is_over |= !entry)) return;
      if (request->kind == Kind::share) {
        link.is_over = !send_share(*entry, *request, link.connection.poll_entry().fd);
      } else if (request->kind == Kind::turn) {
        link.connection.send(entry->is_closed ? ShareRequest::kClosed : entry->turn.load());
      } else {
        link.request = request;
        link.deadline = Clock::now() + std::chrono::milliseconds(request->patience_ms);
      }
    }
  }

  // A reader takes from all its servers at once, so this never waits for another server.
  bool send_share(const Entry& entry, const ShareRequest& request, int socket) try {
    const Unit& unit = entry.units.at(request.number);
    const at::Tensor share = unit.share.variable_data().view(at::kByte);
    for (int64_t start = 0; start < share.numel(); start += kBufferBytes) {
      at::Tensor piece = share.slice(0, start, start + kBufferBytes);
      if (!unit.device.is_cpu()) piece = bring_to_host(piece, entry.streams.at(unit.device));
      std::string_view rest(static_cast<const char*>(piece.const_data_ptr()), piece.nbytes());
      while (!rest.empty()) {
        const ssize_t count = send(socket, rest.data(), rest.size(), MSG_NOSIGNAL);
        if (count < 0 && ((errno != EAGAIN && errno != EINTR) || !find(request.token)))
          return false;
        rest.remove_prefix(std::max<ssize_t>(count, 0));
        if (pollfd room{socket, POLLOUT, 0}; count < 0) poll(&room, 1, 1000);
      }
    }
    return true;
  } catch (const std::exception& error) {
    TORCH_WARN("bucketred could not send this rank's slice of the weights: ", error.what());
    return false;
  }

  // It waits for the stream also if the piece is offloaded: the device may still be writing there.
  at::Tensor bring_to_host(at::Tensor piece, c10::Stream stream) {
    const c10::impl::VirtualGuardImpl device(stream.device_type());
    device.setDevice(stream.device());  // For good: going back could start another device.
    device.exchangeStream(stream);
    if (!piece.is_cpu()) {
      piece = buffer_.narrow(0, 0, piece.numel()).copy_(piece, /*non_blocking=*/true);
    }
    c10::Event done(stream.device_type());
    done.record(stream);
    done.synchronize();
    return piece;
  }

  // The first rank waits for all others to close, and they for it to release. A death ends either.
  void release_when_unwanted(uint64_t token, std::list<Link>& links) {
    const std::shared_ptr<Entry> entry = find(token);
    if (!entry || !entry->is_closed) return;
    if (!std::exchange(entry->awaits_others, true)) {
      const bool is_first = entry->units.front().rank == 0;
      const std::span all(entry->addresses);
      for (const auto& [address, theirs] : is_first ? all.subspan(1) : all.first(1)) {
        Link link{monitor::Connection(connect_for_long(address), /*is_connected=*/false)};
        link.holds = token;
        link.connection.send(
            ShareRequest{is_first ? Kind::await_close : Kind::await_release, theirs});
        if (link.connection.advance(/*is_ready=*/false) == 0) links.push_back(std::move(link));
      }
    }
    if (std::ranges::count(links, std::optional(token), &Link::holds) == 0) release(token);
  }

  // A host that loses power closes nothing. This finds that out within two minutes.
  static monitor::Socket connect_for_long(const std::string& address) {
    monitor::Socket socket = monitor::Socket::connect(address);
    const int on = 1, seconds = 10;
    setsockopt(socket.get(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof(on));
    setsockopt(socket.get(), IPPROTO_TCP, TCP_KEEPIDLE, &seconds, sizeof(seconds));
    setsockopt(socket.get(), IPPROTO_TCP, TCP_KEEPINTVL, &seconds, sizeof(seconds));
    return socket;
  }

  bool is_due_to_hang_up(const Link& link) {
    if (link.holds) return !find(*link.holds);
    if (!link.request) return false;
    const std::shared_ptr<Entry> entry = find(link.request->token);
    return !entry || (link.request->kind == Kind::await_close && entry->is_closed);
  }

  // Returns the milliseconds until one is due, or -1.
  int answer_offers(std::list<Link>& links) {
    std::map<std::pair<uint64_t, uint64_t>, std::vector<Link*>> meetings;
    for (Link& link : links) {
      if (!link.request || link.request->kind != Kind::offer) continue;
      meetings[{link.request->token, link.request->number}].push_back(&link);
    }
    int timeout = -1;
    for (const auto& [key, present] : meetings) {
      const auto [token, number] = key;
      const std::shared_ptr<Entry> entry = find(token);
      if (!entry) continue;
      const bool is_yes = std::ssize(present) == entry->units.front().ranks() ||
                          (entry->turn >= number && !entry->is_closed);
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(
          std::ranges::max(present, {}, &Link::deadline)->deadline - Clock::now());
      if (!is_yes && !entry->is_closed && left.count() > 0) {
        if (timeout < 0 || left.count() < timeout) timeout = static_cast<int>(left.count());
        continue;
      }
      for (Link* link : present) {
        link->connection.send(ShareRequest::Verdict{number, is_yes});
        link->request.reset();
      }
    }
    return timeout;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<uint64_t, std::shared_ptr<Entry>> entries_;  // By token.
  std::unordered_map<c10::Device, c10::Stream> streams_;
  std::atomic<bool> python_exits_ = false;  // From then on, no tensor is freed.

  // Set before the thread uses them.
  monitor::Socket listener_, wakeup_;
  at::Tensor buffer_;
};

}  // namespace

ServedShares::ServedShares(Units units) : entry_(new Entry{std::move(units)}) {
  address_ = ShareServer::instance().add(entry_);
}

ServedShares::~ServedShares() { ShareServer::instance().close(address_.second); }

void ServedShares::introduce(std::vector<ShareAddress> addresses,
                             std::weak_ptr<AbortSignal> abort_signal) {
  entry_->addresses = std::move(addresses);
  entry_->abort_signal = std::move(abort_signal);
}

// The wait is queued now, since the rank's own stream may later stand in a barrier.
void ServedShares::note_written() {
  for (const auto& [device, stream] : entry_->streams) {
    c10::Event written(device.type());
    written.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    written.block(stream);
  }
}

void ServedShares::set_turn(uint64_t number) { entry_->turn = number; }

void ServedShares::release() { ShareServer::instance().release(address_.second); }

// Only C's handlers learn the status. This one is registered last, so it runs first, while the
// device's runtime is still whole.
void serve_shares_at_exit() {
  ShareServer::instance().note_python_exits();
  on_exit([](int status, void*) { ShareServer::instance().finish(status != 0); }, nullptr);
}

}  // namespace bucketred
