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

#include <cstring>
#include <mutex>
#include <set>
#include <system_error>
#include <utility>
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

struct Place {
  sockaddr_storage storage;
  socklen_t bytes;

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
};

Place place_of(const sockaddr* address) {
  Place place{{}, sizeof(sockaddr_in6)};
  if (address->sa_family == AF_INET) place.bytes = sizeof(sockaddr_in);
  std::memcpy(&place.storage, address, place.bytes);
  return place;
}

void append_resolved(const std::string& host, const std::string& port, int flags,
                     std::vector<Place>& places) {
  addrinfo hints = {}, *found = nullptr;
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = flags | AI_NUMERICSERV;
  if (getaddrinfo(host.c_str(), port.c_str(), &hints, &found) != 0) return;
  for (const addrinfo* each = found; each; each = each->ai_next) {
    places.push_back(place_of(each->ai_addr));
  }
  freeaddrinfo(found);
}

std::vector<Place> own_places() {
  std::vector<Place> places;
  const char* chosen = getenv("GLOO_SOCKET_IFNAME");
  if (ifaddrs* found = nullptr; chosen && *chosen && getifaddrs(&found) == 0) {
    const std::string name(chosen, strcspn(chosen, ","));
    for (const ifaddrs* each = found; each; each = each->ifa_next) {
      const int family = each->ifa_addr ? each->ifa_addr->sa_family : AF_UNSPEC;
      if (name == each->ifa_name && (family == AF_INET || family == AF_INET6)) {
        places.push_back(place_of(each->ifa_addr));
      }
    }
    freeifaddrs(found);
  }
  if (char host[256] = {}; places.empty() && gethostname(host, sizeof(host) - 1) == 0) {
    append_resolved(host, "0", 0, places);
  }
  append_resolved("127.0.0.1", "0", AI_NUMERICHOST, places);
  return places;
}

void send_at_once(const Socket& socket) {
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

}  // namespace

template <typename Open>
Socket Socket::open(const Open& make) {
  const std::lock_guard lock(open_descriptors().mutex);
  Socket socket;
  socket.descriptor_ = make();
  socket ? void(open_descriptors().all.insert(socket.descriptor_)) : void(socket.error_ = errno);
  return socket;
}

Socket Socket::listen() {
  int code = EADDRNOTAVAIL;
  for (const Place& place : own_places()) {
    Socket socket =
        open([&] { return ::socket(place.storage.ss_family, SOCK_STREAM | kSocketFlags, 0); });
    if (socket && bind(socket.get(), place.get(), place.bytes) == 0 &&
        ::listen(socket.get(), SOMAXCONN) == 0) {
      return socket;
    }
    code = socket ? errno : socket.error_;
  }
  throw std::system_error(code, std::generic_category(), "opening a port for heartbeats");
}

Socket Socket::connect(const std::string& address) {
  const size_t space = address.find(' ');
  std::vector<Place> places;
  append_resolved(address.substr(0, space), address.substr(space + 1), AI_NUMERICHOST, places);
  Socket socket;
  socket.error_ = EINVAL;
  if (places.empty()) return socket;
  const Place& place = places.front();
  socket = open([&] { return ::socket(place.storage.ss_family, SOCK_STREAM | kSocketFlags, 0); });
  if (!socket) return socket;
  send_at_once(socket);
  if (::connect(socket.get(), place.get(), place.bytes) != 0 && errno != EINPROGRESS) {
    socket.error_ = errno;
  }
  return socket;
}

Socket Socket::event() {
  Socket socket = open([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); });
  if (!socket) throw std::system_error(socket.error_, std::generic_category(), "eventfd");
  return socket;
}

Socket::Socket(Socket&& other) noexcept { *this = std::move(other); }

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
  if (socket) send_at_once(socket);
  return socket;
}

std::string Socket::address() const {
  Place place{{}, sizeof(sockaddr_storage)};
  char host[NI_MAXHOST] = {}, port[NI_MAXSERV] = {};
  getsockname(descriptor_, reinterpret_cast<sockaddr*>(&place.storage), &place.bytes);
  getnameinfo(place.get(), place.bytes, host, sizeof(host), port, sizeof(port),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return std::string(host) + ' ' + port;
}

int Socket::error() const {
  int code = error_;
  socklen_t bytes = sizeof(code);
  if (code == 0) getsockopt(descriptor_, SOL_SOCKET, SO_ERROR, &code, &bytes);
  return code;
}

}  // namespace bucketred::monitor
