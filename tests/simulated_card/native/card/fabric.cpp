#include "card/fabric.h"

#include <c10/util/StringUtil.h>
#include <signal.h>
#include <sys/eventfd.h>

#include <array>
#include <atomic>
#include <thread>

#include "card/findings.h"
#include "card/process.h"

namespace simulated_card {
namespace {

constexpr char kAborted[] = "aborted";
constexpr char kFailed[] = "failed";
constexpr int kMillisecondsBetweenChecks = 100;

// A peer is in a kernel that this rank has not even launched. An abort may be on its way.
constexpr Seconds kTimeToAbort(5);

std::atomic<double> patience_in_seconds = 60;

}  // namespace

Seconds patience() { return Seconds(patience_in_seconds); }
void set_patience(Seconds seconds) { patience_in_seconds = seconds.count(); }

Fabric& Fabric::of(int card) {
  note_use();
  const auto lock = lock_cards();
  Fabric*& fabric = immortal<std::array<Fabric*, kMaxCards>>()[card];
  if (!fabric) fabric = new Fabric;
  return *fabric;
}

Fabric::Fabric() : bell_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  std::thread([this] { serve(); }).detach();
}

void Fabric::submit(Kernel kernel) {
  const std::lock_guard lock(mutex_);
  if (const auto found = closed_.find(kernel.communicator); found != closed_.end()) {
    return kernel.progress->end(found->second);
  }
  kernels_.push_back(std::move(kernel));
  wake();
}

void Fabric::tell(const std::string& peer, Message message) {
  const std::lock_guard lock(mutex_);
  deliver(peer, std::move(message));
  wake();
}

std::optional<Message> Fabric::take(const std::string& communicator, const std::string& channel) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(inbox_, [&](const Message& each) {
    return each.communicator == communicator && each.channel == channel;
  });
  if (found == inbox_.end()) return std::nullopt;
  Message message = std::move(*found);
  inbox_.erase(found);
  return message;
}

void Fabric::abort(const std::string& communicator, const std::vector<std::string>& peers) {
  const std::lock_guard lock(mutex_);
  close(communicator, {});
  for (const std::string& peer : peers) deliver(peer, {communicator, kAborted, {}, {}, {}});
  wake();
}

std::string Fabric::failure_of(const std::string& communicator) {
  const std::lock_guard lock(mutex_);
  const auto found = closed_.find(communicator);
  return found == closed_.end() ? std::string() : found->second;
}

void Fabric::serve() {
  pthread_setname_np(pthread_self(), "simulated_nccl");
  sigset_t all;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  std::unique_lock lock(mutex_);
  while (true) {
    std::vector<pollfd> descriptors = links_.descriptors();
    descriptors.push_back({bell_, POLLIN, 0});
    const int timeout = kernels_.empty() ? -1 : kMillisecondsBetweenChecks;
    lock.unlock();
    poll(descriptors.data(), descriptors.size(), timeout);
    eventfd_t rings;
    eventfd_read(bell_, &rings);
    lock.lock();
    for (Message& message : links_.transfer()) receive(std::move(message));
    while (!kernels_.empty() && try_to_end_first()) {
    }
    mark_stranded();
  }
}

void Fabric::wake() const { eventfd_write(bell_, 1); }

void Fabric::deliver(const std::string& peer, Message message) {
  if (peer != address()) return links_.send(peer, std::move(message));
  message.sender = peer;
  receive(std::move(message));
}

void Fabric::receive(Message message) {
  if (closed_.contains(message.communicator)) return;
  if (message.channel == kAborted) {
    aborted_by_peers_.emplace(message.sender, message.communicator);
  } else if (message.channel == kFailed) {
    report(message.payload);
    close(message.communicator, message.payload);
  } else {
    inbox_.push_back(std::move(message));
  }
}

bool Fabric::try_to_end_first() {
  Kernel& first = kernels_.front();
  if (!first_began_) {
    first_began_ = Time::now();
    crossed_since_.reset();
    for (Exchange& each : first.exchanges) {
      Message copy{first.communicator, each.sent.channel, each.sent.signature, first.label,
                   std::move(each.sent.payload)};
      deliver(each.peer, std::move(copy));
    }
  }
  const std::vector<Inbox::iterator> arrivals = arrivals_for(first);
  std::vector<const Exchange*> missing;
  for (size_t i = 0; i < arrivals.size(); ++i) {
    const Exchange& exchange = first.exchanges[i];
    const bool is_over = arrivals[i] != inbox_.end() && links_.has_sent_all_to(exchange.peer);
    if (!is_over) missing.push_back(&exchange);
  }
  missing.empty() ? land_first(arrivals) : diagnose_first(missing);
  return !first_began_;
}

void Fabric::land_first(const std::vector<Inbox::iterator>& arrivals) {
  const Kernel& first = kernels_.front();
  for (size_t i = 0; i < arrivals.size(); ++i) {
    const Exchange& exchange = first.exchanges[i];
    Message& theirs = *arrivals[i];
    if (theirs.signature == exchange.sent.signature && exchange.land(theirs.payload)) continue;
    return fail(first, {first.communicator},
                c10::str("mismatch: ", first.label, " has met ", theirs.label, ", which sent ",
                         theirs.payload.size(), " bytes."));
  }
  for (const Inbox::iterator& each : arrivals) inbox_.erase(each);
  first.progress->end();
  kernels_.pop_front();
  first_began_.reset();
}

void Fabric::diagnose_first(const std::vector<const Exchange*>& missing) {
  const Kernel& first = kernels_.front();
  const Message* other = nullptr;
  for (const Exchange* each : missing) other = other ? other : other_launch_of(*each);
  if (!other) {
    crossed_since_.reset();
  } else {
    if (!crossed_since_) crossed_since_ = Time::now();
    const bool is_queued = std::any_of(std::next(kernels_.begin()), kernels_.end(), [&](auto& k) {
      return k.communicator == other->communicator;
    });
    if (is_queued || Time::now() - *crossed_since_ > std::min(kTimeToAbort, patience() / 2)) {
      return fail(first, {first.communicator, other->communicator},
                  c10::str("deadlock: the ranks have launched in different orders. ", first.label,
                           " waits for ", other->label, ", and the other way round."));
    }
  }
  const Seconds limit = std::min(patience(), first.watchdog.value_or(patience()));
  if (Time::now() - *first_began_ < limit) return;
  const Exchange& late = *missing.front();
  const char* const state = links_.is_dead(late.peer)                 ? "has died"
                            : has_left(late.peer, first.communicator) ? "has aborted"
                                                                      : "has not begun it";
  fail(first, {first.communicator},
       c10::str("hang: ", first.label, " has waited ", limit.count(), " s for rank ",
                late.peer_rank, ", which ", state, "."));
}

// A peer sends only for the kernel that it is in, and cannot leave that without this card.
const Message* Fabric::other_launch_of(const Exchange& exchange) const {
  const Kernel& first = kernels_.front();
  if (has_left(exchange.peer, first.communicator)) return nullptr;
  for (const Message& each : inbox_) {
    const bool is_from_kernel = each.sender == exchange.peer && !each.label.empty();
    if (!is_from_kernel || has_left(each.sender, each.communicator)) continue;
    if (each.communicator != first.communicator) return &each;
  }
  return nullptr;
}

// For each exchange its message, or the inbox's end.
std::vector<Fabric::Inbox::iterator> Fabric::arrivals_for(const Kernel& kernel) {
  std::vector<Inbox::iterator> arrivals;
  for (const Exchange& exchange : kernel.exchanges) {
    auto each = inbox_.begin();
    while (each != inbox_.end() &&
           (each->sender != exchange.peer || each->communicator != kernel.communicator ||
            each->channel != exchange.awaited_channel || std::ranges::count(arrivals, each) > 0)) {
      ++each;
    }
    arrivals.push_back(each);
  }
  return arrivals;
}

bool Fabric::has_left(const std::string& peer, const std::string& communicator) const {
  return links_.is_dead(peer) || aborted_by_peers_.contains({peer, communicator});
}

void Fabric::mark_stranded() {
  std::set<std::string> stranded;
  for (const Kernel& kernel : kernels_) {
    const auto is_lost = [&](const Exchange& each) {
      return has_left(each.peer, kernel.communicator);
    };
    if (std::ranges::any_of(kernel.exchanges, is_lost)) {
      const std::vector<Inbox::iterator> arrivals = arrivals_for(kernel);
      for (size_t i = 0; i < arrivals.size(); ++i) {
        if (arrivals[i] != inbox_.end() || !is_lost(kernel.exchanges[i])) continue;
        stranded.insert(kernel.communicator);
      }
    }
    if (stranded.contains(kernel.communicator)) kernel.progress->strand();
  }
}

// The peers are told, so that the test ends now, and with the same words on each rank.
void Fabric::fail(const Kernel& kernel, std::vector<std::string> communicators,
                  const std::string& why) {
  report(why);
  for (const std::string& communicator : communicators) {
    for (const Exchange& each : kernel.exchanges) {
      if (each.peer != address()) links_.send(each.peer, {communicator, kFailed, {}, {}, why});
    }
  }
  for (const std::string& communicator : communicators) close(communicator, why);
}

void Fabric::close(const std::string& communicator, const std::string& error) {
  closed_.try_emplace(communicator, error);
  if (!kernels_.empty() && kernels_.front().communicator == communicator) first_began_.reset();
  kernels_.remove_if([&](const Kernel& kernel) {
    if (kernel.communicator == communicator) kernel.progress->end(error);
    return kernel.communicator == communicator;
  });
  inbox_.remove_if([&](const Message& each) { return each.communicator == communicator; });
}

}  // namespace simulated_card
