#pragma once

#include <poll.h>

#include <cerrno>
#include <cstring>
#include <optional>
#include <string>
#include <utility>

namespace bucketred::monitor {

// A descriptor that never blocks, and that a forked child does not keep open. A data loader's
// workers outlive a rank that is killed, and would otherwise hide its death. One that could
// not be opened is empty, and `error` says why. One thread at a time may use it.
class Socket {
 public:
  // On any free port of the address that Gloo uses: that of the first interface in
  // GLOO_SOCKET_IFNAME, or of the host's name, or loopback.
  static Socket listen();

  // Begins to connect. The socket becomes writable when that is over, and `error` then says how.
  static Socket connect(const std::string& address);

  // For waking a thread from poll().
  static Socket event();

  Socket() = default;
  Socket(Socket&& other) noexcept { *this = std::move(other); }
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  int get() const { return descriptor_; }
  explicit operator bool() const { return descriptor_ >= 0; }

  // Empty if no caller waits, or if descriptors have run out.
  Socket accept() const;

  // "<numeric host> <port>"
  std::string address() const;

  int error() const;

 private:
  Socket(int descriptor, int error) : descriptor_(descriptor), error_(error) {}

  template <typename Open>
  static Socket open(const Open& make);

  int descriptor_ = -1;
  int error_ = 0;
};

// Buffers packets of a fixed size, so that it never blocks. One thread at a time may use it.
class Connection {
 public:
  Connection(Socket socket, bool is_connected)
      : socket_(std::move(socket)), is_connected_(is_connected) {}

  bool is_connected() const { return is_connected_; }
  bool has_unsent() const { return !outbox_.empty(); }

  pollfd poll_entry() const {
    return {socket_.get(), static_cast<short>(has_unsent() ? POLLIN | POLLOUT : POLLIN), 0};
  }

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
  void pop(size_t bytes) { inbox_.erase(0, bytes); }

 private:
  static constexpr size_t kLongestOutbox = 1 << 16;

  void flush();

  Socket socket_;
  bool is_connected_;
  std::string outbox_, inbox_;
};

// Whether this errno says that the peer's host is there, and its socket is not.
inline bool is_reset(int error) {
  return error == ECONNRESET || error == ECONNREFUSED || error == EPIPE;
}

}  // namespace bucketred::monitor
