#include "monitor/socket.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <set>
#include <vector>

namespace bucketred::monitor {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

struct OpenDescriptors {
  std::mutex mutex;
  std::set<int> all;
};

// Never destroyed: sockets may outlive static destructors.
OpenDescriptors& open_descriptors() {
  static OpenDescriptors* const instance = [] {
    pthread_atfork([] { open_descriptors().mutex.lock(); },
                   [] { open_descriptors().mutex.unlock(); },
                   [] {
                     for (int descriptor : open_descriptors().all) close(descriptor);
                     open_descriptors().all.clear();
                     open_descriptors().mutex.unlock();
                   });
    return new OpenDescriptors;
  }();
  return *instance;
}

struct Endpoint {
  sockaddr_storage storage;
  socklen_t bytes;

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  int make_socket() const { return socket(storage.ss_family, SOCK_STREAM | kSocketFlags, 0); }
};

Endpoint endpoint_of(const sockaddr* address) {
  Endpoint endpoint{{}, sizeof(sockaddr_in6)};
  if (address->sa_family == AF_INET) endpoint.bytes = sizeof(sockaddr_in);
  std::memcpy(&endpoint.storage, address, endpoint.bytes);
  return endpoint;
}

void append_resolved(const std::string& host, const std::string& port, int flags,
                     std::vector<Endpoint>& endpoints) {
  addrinfo hints = {}, *found = nullptr;
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = flags | AI_NUMERICSERV;
  if (getaddrinfo(host.c_str(), port.c_str(), &hints, &found) != 0) return;
  for (const addrinfo* each = found; each; each = each->ai_next) {
    endpoints.push_back(endpoint_of(each->ai_addr));
  }
  freeaddrinfo(found);
}

std::vector<Endpoint> own_endpoints() {
  std::vector<Endpoint> endpoints;
  const char* chosen = getenv("GLOO_SOCKET_IFNAME");
  if (ifaddrs* found = nullptr; chosen && *chosen && getifaddrs(&found) == 0) {
    const std::string name(chosen, strcspn(chosen, ","));
    for (const ifaddrs* each = found; each; each = each->ifa_next) {
      const int family = each->ifa_addr ? each->ifa_addr->sa_family : AF_UNSPEC;
      if (name == each->ifa_name && (family == AF_INET || family == AF_INET6)) {
        endpoints.push_back(endpoint_of(each->ifa_addr));
      }
    }
    freeifaddrs(found);
  }
  if (char host[256] = {}; endpoints.empty() && gethostname(host, sizeof(host) - 1) == 0) {
    append_resolved(host, "0", 0, endpoints);
  }
  append_resolved("127.0.0.1", "0", AI_NUMERICHOST, endpoints);
  return endpoints;
}

void disable_nagle(const Socket& socket) {
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

}  // namespace

template <typename Open>
Socket Socket::open(const Open& make) {
  const std::lock_guard lock(open_descriptors().mutex);
  const int descriptor = make();
  if (descriptor < 0) return Socket(-1, errno);
  open_descriptors().all.insert(descriptor);
  return Socket(descriptor, 0);
}

Socket Socket::listen() {
  int error = EADDRNOTAVAIL;
  for (const Endpoint& endpoint : own_endpoints()) {
    Socket socket = open([&] { return endpoint.make_socket(); });
    if (socket && bind(socket.get(), endpoint.get(), endpoint.bytes) == 0 &&
        ::listen(socket.get(), SOMAXCONN) == 0) {
      return socket;
    }
    error = socket ? errno : socket.error_;
  }
  return Socket(-1, error);
}

Socket Socket::connect(const std::string& address) {
  const size_t space = address.find(' ');
  std::vector<Endpoint> endpoints;
  append_resolved(address.substr(0, space), address.substr(space + 1), AI_NUMERICHOST, endpoints);
  if (endpoints.empty()) return Socket(-1, EINVAL);
  const Endpoint& endpoint = endpoints.front();
  Socket socket = open([&] { return endpoint.make_socket(); });
  if (!socket) return socket;
  disable_nagle(socket);
  if (::connect(socket.get(), endpoint.get(), endpoint.bytes) != 0 && errno != EINPROGRESS) {
    socket.error_ = errno;
  }
  return socket;
}

Socket Socket::event() {
  return open([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); });
}

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(error_, other.error_);
  return *this;
}

Socket::~Socket() {
  if (descriptor_ < 0) return;
  const std::lock_guard lock(open_descriptors().mutex);
  if (open_descriptors().all.erase(descriptor_)) close(descriptor_);
}

Socket Socket::accept() const {
  Socket socket = open([&] { return accept4(descriptor_, nullptr, nullptr, kSocketFlags); });
  if (socket) disable_nagle(socket);
  return socket;
}

std::string Socket::address() const {
  Endpoint endpoint{{}, sizeof(sockaddr_storage)};
  char host[NI_MAXHOST] = {}, port[NI_MAXSERV] = {};
  getsockname(descriptor_, reinterpret_cast<sockaddr*>(&endpoint.storage), &endpoint.bytes);
  getnameinfo(endpoint.get(), endpoint.bytes, host, sizeof(host), port, sizeof(port),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return std::string(host) + ' ' + port;
}

int Socket::error() const {
  int code = error_;
  socklen_t bytes = sizeof(code);
  if (code == 0) getsockopt(descriptor_, SOL_SOCKET, SO_ERROR, &code, &bytes);
  return code;
}

int Connection::advance(bool is_ready) {
  if (!is_connected_ && (is_ready || !socket_)) {
    if (const int error = socket_.error()) return error;
    is_connected_ = true;
  }
  if (is_ready) {
    char bytes[4096];
    const ssize_t count = recv(socket_.get(), bytes, sizeof(bytes), 0);
    if (count == 0) return ECONNRESET;
    if (count < 0 && errno != EAGAIN && errno != EINTR) return errno;
    if (count > 0) inbox_.append(bytes, count);
  }
  flush();
  return 0;
}

void Connection::flush() {
  if (!is_connected_ || outbox_.empty()) return;
  const ssize_t count = ::send(socket_.get(), outbox_.data(), outbox_.size(), MSG_NOSIGNAL);
  if (count > 0) outbox_.erase(0, count);
}

}  // namespace bucketred::monitor
