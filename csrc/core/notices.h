#pragma once

#include <exception>
#include <memory>

#include "core/ledger.h"
#include "core/worker.h"

namespace bucketred {

// Tells the other ranks which wrappers' buckets this one launches ahead of the ledger. It is called
// under the group's lock, and has a thread of its own for the exchanges.
//
// [Note: notices]
// A device-wide sync can come at any moment, and waits for every collective that the rank has
// launched. So a rank must never wait on the host for a peer while it holds back a collective that
// this peer has launched. But a rank that has skipped a wrapper, has failed, or is in `reduce()`
// does not know what the others launch.
// 1. Before a rank launches the first bucket of the next wrapper in the LaunchOrder, it posts a
//    *notice*: a ledger with two flags and nothing else. It does not wait for the exchange.
// 2. Notices and ledgers match each other on the channel. So a rank that waits for the ledger gets
//    the notice instead. It launches all of that wrapper, and offers its ledger again.
// The n-th notice of a round is always for the n-th wrapper, so it needs no name.
class Notices {
 public:
  // How many wrappers of the LaunchOrder, from its start, some rank is known to launch.
  size_t count() const { return count_; }

  // `empty` is a ledger of this round in which nothing is set.
  void post(ControlChannel& channel, Ledger empty) {
    empty.set(Ledger::Flag::in_backward);
    empty.set(Ledger::Flag::launching);
    if (!worker_) worker_ = std::make_unique<Worker>();
    worker_->post([this, &channel, notice = std::move(empty)]() mutable {
      try {
        if (!error_) notice.exchange(channel);
      } catch (...) {
        error_ = std::current_exception();
      }
    });
    ++count_;
  }

  // Exchanges `ledger` after all that was posted. Returns whether it has met a notice.
  bool exchange(ControlChannel& channel, Ledger& ledger) {
    if (worker_) worker_->wait_until_idle();
    if (error_) std::rethrow_exception(error_);
    ledger.exchange(channel);
    const bool has_met_one = ledger.has(Ledger::Flag::launching);
    count_ += has_met_one;
    return has_met_one;
  }

  // Waits for what was posted, which must have been matched or have failed, and forgets it.
  void reset() {
    if (worker_) worker_->wait_until_idle();
    error_ = nullptr;
    count_ = 0;
  }

 private:
  size_t count_ = 0;
  std::exception_ptr error_;  // The thread's, until it is idle.
  std::unique_ptr<Worker> worker_;
};

}  // namespace bucketred
