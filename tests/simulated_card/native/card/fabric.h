// Runs a card's NCCL kernels, on a thread: one at a time, in launch order, whatever their
// communicators and streams. NCCL promises no more than that, since a kernel that waits for its
// peers may keep the next from starting. So ranks that launch in different orders deadlock here.
#pragma once

#include <list>
#include <optional>
#include <set>

#include "card/links.h"
#include "card/pending.h"

namespace simulated_card {

using Seconds = std::chrono::duration<double>;

// A kernel that has waited this long for a peer is reported as a hang.
Seconds patience();
void set_patience(Seconds seconds);

// A kernel's exchange with one peer, which may be this card. Each sends one message to the other.
struct Exchange {
  std::string peer;
  int peer_rank;
  Message sent;
  std::string awaited_channel;
  // Takes the peer's payload. Returns false if that has the wrong size.
  std::function<bool(std::string&)> land;
};

struct Kernel {
  std::string communicator;
  std::string label;
  std::vector<Exchange> exchanges;  // They land in this order.
  std::optional<Seconds> watchdog;
  std::shared_ptr<Progress> progress;
};

// Any thread may call it.
class Fabric {
 public:
  static Fabric& of(int card);

  const std::string& address() const { return links_.address(); }
  void submit(Kernel kernel);

  // Messages between hosts, which do not queue behind kernels.
  void tell(const std::string& peer, Message message);
  std::optional<Message> take(const std::string& communicator, const std::string& channel);

  // Ends the communicator's kernels. Those of its peers go on waiting.
  void abort(const std::string& communicator, const std::vector<std::string>& peers);

  // Empty, unless a deadlock, a mismatch or a hang has ended the communicator.
  std::string failure_of(const std::string& communicator);

 private:
  using Time = std::chrono::steady_clock;
  using Inbox = std::list<Message>;

  Fabric();
  void serve();
  void wake() const;
  void deliver(const std::string& peer, Message message);
  void receive(Message message);
  bool try_to_end_first();
  void land_first(const std::vector<Inbox::iterator>& arrivals);
  void diagnose_first(const std::vector<const Exchange*>& missing);
  const Message* other_launch_of(const Exchange& exchange) const;
  std::vector<Inbox::iterator> arrivals_for(const Kernel& kernel);
  bool has_left(const std::string& peer, const std::string& communicator) const;
  void mark_stranded();
  void fail(const Kernel& kernel, std::vector<std::string> communicators, const std::string& why);
  void close(const std::string& communicator, const std::string& error);

  std::mutex mutex_;
  Links links_;
  const int bell_;
  std::list<Kernel> kernels_;
  std::optional<Time::time_point> first_began_;
  std::optional<Time::time_point> crossed_since_;
  Inbox inbox_;
  std::map<std::string, std::string> closed_;  // For each communicator, its failure if any.
  std::set<std::pair<std::string, std::string>> aborted_by_peers_;
};

}  // namespace simulated_card
