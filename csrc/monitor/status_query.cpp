#include "monitor/status_query.h"

#include <vector>

#include "monitor/connection.h"

namespace bucketred::monitor {
namespace {

constexpr std::chrono::seconds kQueryTimeout(2);

// Nothing while the reply is incomplete. Heartbeats and broadcasts may come ahead of it.
std::optional<StatusReply> read_reply(Connection& connection, bool is_ready) {
  if (const int error = connection.advance(is_ready)) {
    return is_reset(error) ? NoReply::gone : NoReply::unreachable;
  }
  std::optional<Message> header;
  while ((header = connection.peek<Message>()) && header->kind < Message::Kind::status) {
    connection.pop_message();
  }
  if (!header) return std::nullopt;
  if (header->kind != Message::Kind::status || header->detail != sizeof(RankStatus::Snapshot)) {
    return NoReply::unreachable;
  }
  const auto packet = connection.peek<StatusPacket>();
  if (!packet) return std::nullopt;
  if (packet->snapshot.activity > RankStatus::Activity::comm_hook) return NoReply::unreachable;
  return packet->snapshot;
}

}  // namespace

std::map<int, StatusReply> query_status(const std::map<int, std::string>& addresses,
                                        uint64_t secret) {
  const Clock::time_point deadline = Clock::now() + kQueryTimeout;
  std::map<int, StatusReply> replies;
  std::map<int, Connection> pending;
  for (const auto& [rank, address] : addresses) {
    replies[rank] = NoReply::silent;
    pending.try_emplace(rank, Socket::connect(address), /*is_connected=*/false);
    pending.at(rank).send(Message{.kind = Message::Kind::status_query, .value = secret});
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
