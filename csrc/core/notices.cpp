#include "core/notices.h"

namespace bucketred {

void Notices::post(ControlChannel& channel, Ledger empty) {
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

bool Notices::exchange(ControlChannel& channel, Ledger& ledger) {
  if (worker_) worker_->wait_until_idle();
  if (error_) std::rethrow_exception(error_);
  ledger.exchange(channel);
  const bool has_met_one = ledger.has(Ledger::Flag::launching);
  count_ += has_met_one;
  return has_met_one;
}

void Notices::reset() {
  if (worker_) worker_->wait_until_idle();
  error_ = nullptr;
  count_ = 0;
}

}  // namespace bucketred
