#include "card/links.h"

#include <c10/util/Exception.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>

namespace simulated_card {
namespace {

// A message travels as the sizes of these, and then their bytes.
constexpr std::array kFields{&Message::sender,    &Message::communicator, &Message::channel,
                             &Message::signature, &Message::label,        &Message::payload};
using FieldSizes = std::array<size_t, kFields.size()>;

// Names are abstract, so a process that is killed leaves no file behind.
template <typename Attach>
int open_socket(const std::string& address, Attach attach, bool& is_attached) {
  const int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  TORCH_CHECK(descriptor >= 0, "The simulated card cannot open a socket: ", strerror(errno));
  sockaddr_un name{AF_UNIX, {}};
  address.copy(name.sun_path + 1, sizeof(name.sun_path) - 1);
  is_attached = attach(descriptor, reinterpret_cast<const sockaddr*>(&name), sizeof(name)) == 0;
  return descriptor;
}

// Returns false at the end of the stream.
bool read_all(int socket, std::string& buffer) {
  char chunk[1 << 16];
  ssize_t size;
  while ((size = read(socket, chunk, sizeof(chunk))) > 0) buffer.append(chunk, size);
  return size < 0 && (errno == EAGAIN || errno == EINTR);
}

void take_whole_messages(std::string& buffer, std::vector<Message>& messages) {
  size_t at = 0;
  for (FieldSizes sizes; buffer.size() - at >= sizeof(sizes);) {
    std::memcpy(sizes.data(), buffer.data() + at, sizeof(sizes));
    if (buffer.size() - at < std::accumulate(sizes.begin(), sizes.end(), sizeof(sizes))) break;
    at += sizeof(sizes);
    Message& message = messages.emplace_back();
    for (size_t i = 0; i < kFields.size(); at += sizes[i++]) {
      message.*kFields[i] = buffer.substr(at, sizes[i]);
    }
  }
  if (at > 0) buffer = buffer.substr(at);
}

}  // namespace

Links::Links() : address_(c10::str("simulated-card-", getpid(), "-", std::random_device()())) {
  bool is_bound;
  listener_ = open_socket(address_, bind, is_bound);
  TORCH_CHECK(is_bound && listen(listener_, SOMAXCONN) == 0,
              "The simulated card cannot listen: ", strerror(errno));
}

void Links::send(const std::string& address, Message message) {
  const auto [found, is_new] = outgoing_.try_emplace(address);
  Outgoing& link = found->second;
  if (is_new) {
    bool is_connected;
    link.socket = open_socket(address, connect, is_connected);
    if (!is_connected) close(std::exchange(link.socket, -1));
  }
  if (link.socket < 0) return;
  message.sender = address_;
  FieldSizes sizes;
  std::string chunk(sizeof(sizes), '\0');
  for (size_t i = 0; i < kFields.size(); ++i) {
    sizes[i] = (message.*kFields[i]).size();
    chunk += message.*kFields[i];
  }
  std::memcpy(chunk.data(), sizes.data(), sizeof(sizes));
  link.chunks.push_back(std::move(chunk));
  flush(link);
}

bool Links::has_sent_all_to(const std::string& address) const {
  const auto found = outgoing_.find(address);
  return found == outgoing_.end() || found->second.chunks.empty();
}

bool Links::is_dead(const std::string& address) const {
  const auto found = outgoing_.find(address);
  return found != outgoing_.end() && found->second.socket < 0;
}

std::vector<pollfd> Links::descriptors() const {
  std::vector<pollfd> all{{listener_, POLLIN, 0}};
  for (const auto& [socket, buffer] : incoming_) all.push_back({socket, POLLIN, 0});
  for (const auto& [address, link] : outgoing_) {
    const short events = link.chunks.empty() ? POLLIN : POLLIN | POLLOUT;
    if (link.socket >= 0) all.push_back({link.socket, events, 0});
  }
  return all;
}

std::vector<Message> Links::transfer() {
  // Deaths are noted first, so that the dead peers' last messages are read below.
  for (auto& [address, link] : outgoing_) {
    if (link.socket < 0) continue;
    flush(link);
    if (std::string nothing; read_all(link.socket, nothing)) continue;
    close(link.socket);
    link = {};
  }
  for (int socket; (socket = accept4(listener_, {}, {}, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;) {
    incoming_[socket] = {};
  }
  std::vector<Message> messages;
  for (auto each = incoming_.begin(); each != incoming_.end();) {
    const bool is_open = read_all(each->first, each->second);
    take_whole_messages(each->second, messages);
    if (!is_open) close(each->first);
    each = is_open ? std::next(each) : incoming_.erase(each);
  }
  return messages;
}

void Links::flush(Outgoing& link) {
  while (!link.chunks.empty()) {
    const std::string_view rest = std::string_view(link.chunks.front()).substr(link.sent_of_first);
    const ssize_t sent = ::send(link.socket, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent <= 0) return;
    link.sent_of_first += sent;
    if (link.sent_of_first < link.chunks.front().size()) continue;
    link.chunks.pop_front();
    link.sent_of_first = 0;
  }
}

}  // namespace simulated_card
