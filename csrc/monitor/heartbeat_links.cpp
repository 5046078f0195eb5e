#include "monitor/heartbeat_links.h"

#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace bucketred::monitor {
namespace {

constexpr Seconds kTick(0.02);
constexpr Seconds kPatienceWithStrangers(60);
constexpr size_t kLongestOutbox = 1 << 16;

}  // namespace

HeartbeatLinks::HeartbeatLinks(uint64_t secret, uint64_t token, std::optional<Seconds> timeout,
                               Listener& listener)
    : secret_(secret),
      token_(token),
      timeout_(timeout),
      listener_(listener),
      process_id_(getpid()),
      door_(Socket::listen()),
      bell_(Socket::event()),
      address_(door_.address()),
      thread_(std::make_unique<std::thread>([this] { run(); })) {}

void HeartbeatLinks::watch(const std::map<uint64_t, std::string>& addresses) {
  const std::lock_guard lock(mutex_);
  if (is_closing_) return;
  const auto is_dropped = [&](uint64_t token) {
    return watched_.contains(token) && !addresses.contains(token);
  };
  for (Line& line : lines_) line.is_closed |= line.token && is_dropped(*line.token);
  std::erase_if(watched_, [&](uint64_t token) { return !addresses.contains(token); });
  for (const auto& [token, address] : addresses) {
    if (!watched_.insert(token).second) continue;
    lines_.push_back({Socket::connect(address), token, true, false});
    post(lines_.back(), {Message::kHello, 0, token_, secret_});
  }
  wake();
}

void HeartbeatLinks::tell(const Message& message) {
  if (getpid() != process_id_) return;
  const std::lock_guard lock(mutex_);
  if (is_closing_) return;
  accept_callers();
  for (Line& line : lines_) post(line, message);
  wake();
}

void HeartbeatLinks::close() {
  if (getpid() != process_id_) return void(thread_.release());  // It is the parent's.
  std::call_once(closed_, [this] {
    {
      const std::lock_guard lock(mutex_);
      is_closing_ = true;
      wake();
    }
    thread_->join();
    lines_.clear();
    door_ = Socket();
    bell_ = Socket();
  });
}

void HeartbeatLinks::wake() const { eventfd_write(bell_.get(), 1); }

std::optional<Seconds> HeartbeatLinks::beat_interval() const {
  if (!timeout_) return std::nullopt;
  return std::clamp(*timeout_ / 8, Seconds(0.005), Seconds(1));
}

void HeartbeatLinks::run() {
  using Clock = std::chrono::steady_clock;
  sigset_t all;
  sigfillset(&all);
  for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);  // For faulthandler.
  pthread_sigmask(SIG_BLOCK, &all, nullptr);

  bool is_ticking = false, can_accept = true;
  Clock::time_point looked = Clock::now(), beaten;
  std::unique_lock lock(mutex_);
  while (!is_closing_) {
    std::vector<pollfd> polled{{bell_.get(), POLLIN, 0},
                               {can_accept ? door_.get() : -1, POLLIN, 0}};
    std::optional<Seconds> nap = beat_interval();
    const auto shorten = [&](Seconds most) { nap = std::min(nap.value_or(most), most); };
    for (const Line& line : lines_) {
      const short events = line.outbox.empty() ? POLLIN : POLLIN | POLLOUT;
      polled.push_back({line.socket.get(), events, 0});
      if (!line.token) shorten(Seconds(1));
    }
    if (is_ticking || !can_accept) shorten(kTick);
    lock.unlock();
    poll(polled.data(), polled.size(), nap ? static_cast<int>(nap->count() * 1000) + 1 : -1);
    lock.lock();

    const Clock::time_point now = Clock::now();
    const Seconds passed = std::min<Seconds>(now - looked, 2 * nap.value_or(Seconds()));
    looked = now;
    eventfd_t rings;
    eventfd_read(bell_.get(), &rings);
    can_accept = accept_callers();
    const bool beats = timeout_ && now - beaten >= *beat_interval() / 2;
    if (beats) beaten = now;

    // Only this thread removes lines, so those that it polled still come first.
    News news;
    size_t number = 2;
    for (Line& line : lines_) {
      const bool is_new = number >= polled.size(), is_ready = !is_new && polled[number++].revents;
      if (line.is_closed) continue;
      if (!is_new) line.silence += passed;
      if (!line.is_connected && (is_ready || !line.socket)) {
        const int error = line.socket.error();
        error ? lose(line, error, news) : void(line.is_connected = true);
      }
      if (line.is_connected && (is_ready || is_new)) receive(line, news);
      if (beats && !line.is_watched && line.outbox.empty()) post(line, {Message::kBeat, 0, 0, 0});
      serve(line, news);
    }
    std::erase_if(lines_, [](const Line& line) { return line.is_closed; });

    lock.unlock();
    for (const Message& message : news.messages) listener_.on_message(message);
    for (const auto& [token, cause] : news.losses) listener_.on_loss(token, cause);
    is_ticking = listener_.on_tick(is_ticking ? passed : Seconds());
    lock.lock();
  }
}

// Returns false if descriptors have run out.
bool HeartbeatLinks::accept_callers() {
  for (;;) {
    Socket socket = door_.accept();
    if (!socket) return socket.error() == EAGAIN || socket.error() == ECONNABORTED;
    lines_.push_back({std::move(socket), std::nullopt, false, true});
  }
}

void HeartbeatLinks::serve(Line& line, News& news) {
  flush(line);
  if (line.is_watched && timeout_ && line.silence > *timeout_) lose(line, ETIMEDOUT, news);
  line.is_closed |= !line.token && line.silence > kPatienceWithStrangers;
}

void HeartbeatLinks::receive(Line& line, News& news) {
  char bytes[4096];
  const ssize_t count = recv(line.socket.get(), bytes, sizeof(bytes), 0);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (count <= 0) return lose(line, count == 0 ? ECONNRESET : errno, news);
  line.inbox.append(bytes, count);
  for (Message message; line.inbox.size() >= sizeof(message) && !line.is_closed;) {
    std::memcpy(&message, line.inbox.data(), sizeof(message));
    line.inbox.erase(0, sizeof(message));
    if (!line.token && message.kind == Message::kQuestion && message.value == secret_) {
      answer(line);
    } else if (!line.token) {
      line.is_closed = message.kind != Message::kHello || message.value != secret_;
      line.token = message.token;
    } else if (message.kind > Message::kBeat) {
      news.messages.push_back(message);
    }
    line.silence = {};
  }
}

void HeartbeatLinks::answer(Line& line) {
  const std::string text = listener_.answer();
  uint64_t words[2];
  for (size_t at = 0; at < text.size(); at += sizeof(words)) {
    words[0] = words[1] = 0;
    text.copy(reinterpret_cast<char*>(words), sizeof(words), at);
    post(line, {Message::kAnswer, static_cast<uint32_t>(text.size() - at), words[0], words[1]});
  }
}

void HeartbeatLinks::lose(Line& line, int error, News& news) {
  if (std::exchange(line.is_closed, true) || !line.is_watched) return;
  const bool is_reset = error == ECONNRESET || error == ECONNREFUSED || error == EPIPE;
  const Cause cause = !line.is_connected && error != ETIMEDOUT ? Cause::refused
                      : is_reset                               ? Cause::closed
                                                               : Cause::silent;
  news.losses.emplace_back(*line.token, cause);
}

void HeartbeatLinks::post(Line& line, const Message& message) {
  if (line.is_closed || line.outbox.size() >= kLongestOutbox) return;
  line.outbox.append(reinterpret_cast<const char*>(&message), sizeof(message));
  flush(line);
}

// A failure shows when the line is read.
void HeartbeatLinks::flush(Line& line) {
  if (!line.is_connected || line.outbox.empty()) return;
  const ssize_t count =
      send(line.socket.get(), line.outbox.data(), line.outbox.size(), MSG_NOSIGNAL);
  if (count > 0) line.outbox.erase(0, count);
}

}  // namespace bucketred::monitor
