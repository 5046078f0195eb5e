#pragma once

#include <string>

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
  Socket(Socket&& other) noexcept;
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
  template <typename Open>
  static Socket open(const Open& make);

  int descriptor_ = -1;
  int error_ = 0;
};

}  // namespace bucketred::monitor
