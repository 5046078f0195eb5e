#include "shard/share_client.h"

#include <sys/socket.h>

#include <set>

#include "monitor/wait.h"

namespace bucketred {
namespace {

[[noreturn]] void lose_server(int rank, const std::string& why) {
  throw Error(Error::Kind::peer_lost,
              c10::str("Rank ", rank, " no longer serves its slice of these weights (", why,
                       "). It has died, or ended with an error or by os._exit(). See its output."));
}

}  // namespace

ShareClient::ShareClient(std::shared_ptr<ServedShares> own, std::vector<ShareAddress> addresses,
                         int rank, std::shared_ptr<AbortSignal> abort_signal, Duration patience,
                         Duration timeout)
    : own_(std::move(own)),
      addresses_(std::move(addresses)),
      rank_(rank),
      abort_signal_(std::move(abort_signal)),
      patience_(patience),
      timeout_(timeout) {
  own_->introduce(addresses_, abort_signal_);
}

template <typename Packet>
Packet ShareClient::receive_from(int rank, int socket) {
  Packet packet;
  receive({{rank, socket, std::as_writable_bytes(std::span(&packet, 1))}});
  return packet;
}

bool ShareClient::will_all_come(uint64_t number) {
  using Kind = ShareRequest::Kind;
  constexpr int kLongestPauseMs = 16;
  if (has_one_left_) return false;
  const uint64_t patience = number == waited_for_ ? 0 : patience_.count();
  pollfd first{ask(0, for_offers_, {Kind::offer, 0, number, patience}), POLLIN, 0};
  const int next = (rank_ + 1) % std::ssize(addresses_);
  for (int pause = 1;; pause = std::min(2 * pause, kLongestPauseMs)) {
    bool is_refused = false;
    if (poll(&first, 1, pause) > 0) {
      const auto verdict = receive_from<ShareRequest::Verdict>(0, first.fd);
      if (verdict.number != number) continue;
      if (verdict.is_yes) return true;
      is_refused = true;
    }
    const auto turn = receive_from<uint64_t>(next, ask(next, sockets_[next], {Kind::turn, 0}));
    has_one_left_ = turn == ShareRequest::kClosed;
    if (!has_one_left_ && turn >= number) return true;
    if (has_one_left_ || is_refused) break;
    abort_signal_->check();
  }
  waited_for_ = number;
  return false;
}

// It allocates all before it asks for anything.
at::Tensor ShareClient::fetch(const Unit& unit, size_t number) {
  const int64_t share = unit.shares.share;
  const at::Tensor all = unit.allocate(unit.ranks() * share, unit.device);
  const at::Tensor on_host = all.is_cpu() ? all : unit.allocate(all.numel(), at::kCPU);
  std::set<int> owners;
  for (const Run& run : unit.shares.runs) owners.insert(run.rank);
  owners.erase(rank_);
  std::vector<Reply> replies;
  const std::span bytes(static_cast<std::byte*>(on_host.data_ptr()), on_host.nbytes());
  for (int owner : owners) {
    const int socket = ask(owner, sockets_[owner], {ShareRequest::Kind::share, 0, number});
    replies.push_back(
        {owner, socket, bytes.subspan(owner * unit.share.nbytes(), unit.share.nbytes())});
  }
  receive(std::move(replies));
  all.copy_(on_host);
  all.narrow(0, rank_ * share, share).copy_(unit.share);
  return all;
}

int ShareClient::ask(int rank, monitor::Socket& socket, ShareRequest request) {
  if (!socket) {
    socket = monitor::Socket::connect(addresses_[rank].first);
    if (pollfd ready{socket.get(), POLLOUT, 0}; socket) await({&ready, 1}, rank);
    if (const int error = socket.error()) lose_server(rank, std::strerror(error));
  }
  request.token = addresses_[rank].second;
  if (send(socket.get(), &request, sizeof(request), MSG_NOSIGNAL) != ssize_t{sizeof(request)}) {
    lose_server(rank, std::strerror(errno));
  }
  return socket.get();
}

void ShareClient::receive(std::vector<Reply> replies) {
  while (!replies.empty()) {
    std::vector<pollfd> sockets;
    for (const Reply& reply : replies) sockets.push_back({reply.socket, POLLIN, 0});
    await(sockets, replies.front().rank);
    for (size_t at = 0; Reply& reply : replies) {
      if (!sockets[at++].revents) continue;
      const ssize_t count = recv(reply.socket, reply.rest.data(), reply.rest.size(), 0);
      if (count == 0) lose_server(reply.rank, "it has hung up");
      if (count < 0 && errno != EAGAIN && errno != EINTR) {
        lose_server(reply.rank, std::strerror(errno));
      }
      reply.rest = reply.rest.subspan(std::max<ssize_t>(count, 0));
    }
    std::erase_if(replies, [](const Reply& reply) { return reply.rest.empty(); });
  }
}

// Until one is ready. `rank` is the one to blame if none is.
void ShareClient::await(std::span<pollfd> sockets, int rank) {
  constexpr int kTickMs = 100;
  const auto deadline = std::chrono::steady_clock::now() + timeout_;
  monitor::Wait wait(abort_signal_, [] {});
  while (poll(sockets.data(), sockets.size(), kTickMs) <= 0) {
    wait.run_signal_handler();
    abort_signal_->check();
    if (std::chrono::steady_clock::now() > deadline) {
      lose_server(rank, "no answer within the process group's timeout");
    }
  }
}

}  // namespace bucketred
