// Messages between the cards of one host, over Unix sockets. No call blocks.
#pragma once

#include <poll.h>

#include <deque>
#include <map>
#include <string>
#include <vector>

namespace simulated_card {

struct Message {
  std::string communicator;
  std::string channel;    // Messages of one sender, communicator and channel match in order.
  std::string signature;  // What both sides must agree on.
  std::string label;      // The launch that it belongs to, in words.
  std::string payload;
  std::string sender = {};
};

// Its owner's lock guards it.
class Links {
 public:
  Links();

  const std::string& address() const { return address_; }
  void send(const std::string& address, Message message);
  bool has_sent_all_to(const std::string& address) const;

  // Once this is true, `transfer` has returned all that the peer sent.
  bool is_dead(const std::string& address) const;

  // When poll() finds one of these ready, `transfer` has something to do.
  std::vector<pollfd> descriptors() const;
  std::vector<Message> transfer();

 private:
  struct Outgoing {
    int socket = -1;  // Or -1, once the peer is dead.
    std::deque<std::string> chunks;
    size_t sent_of_first = 0;
  };

  static void flush(Outgoing& link);

  std::string address_;
  int listener_;
  std::map<std::string, Outgoing> outgoing_;
  std::map<int, std::string> incoming_;  // For each socket, the start of its next message.
};

}  // namespace simulated_card
