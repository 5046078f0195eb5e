#include "monitor/connection.h"

#include <sys/socket.h>

#include <cerrno>

namespace bucketred::monitor {

pollfd Connection::poll_entry() const {
  return {socket_.get(), static_cast<short>(has_unsent() ? POLLIN | POLLOUT : POLLIN), 0};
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

bool is_reset(int error) { return error == ECONNRESET || error == ECONNREFUSED || error == EPIPE; }

}  // namespace bucketred::monitor
