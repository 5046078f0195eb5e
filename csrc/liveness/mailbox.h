#pragma once

#include <condition_variable>
#include <deque>

#include "liveness/lines.h"
#include "liveness/whereabouts.h"

namespace bucketred::liveness {

// Lines whose news a thread of Python's collects.
class Mailbox final : private Lines::Listener {
 public:
  static constexpr uint32_t kLoss = 0;  // Its detail is a Lines::Cause.

  Mailbox(uint64_t secret, uint64_t token, Seconds timeout)
      : lines_(secret, token, timeout, *this) {}

  Lines& lines() { return lines_; }
  const std::shared_ptr<Whereabouts>& whereabouts() const { return whereabouts_; }

  void post(const Message& message) {
    const std::lock_guard lock(mutex_);
    news_.push_back(message);
    posted_.notify_all();
  }

  // Waits for news, but no longer than this.
  std::deque<Message> collect(Seconds patience) {
    std::unique_lock lock(mutex_);
    posted_.wait_for(lock, patience, [&] { return !news_.empty(); });
    return std::exchange(news_, {});
  }

 private:
  void on_loss(uint64_t token, Lines::Cause cause) override {
    post({kLoss, static_cast<uint32_t>(cause), token, 0});
  }

  void on_message(const Message& message) override { post(message); }
  std::string answer() override { return whereabouts_->tell(); }

  const std::shared_ptr<Whereabouts> whereabouts_ = std::make_shared<Whereabouts>();
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<Message> news_;
  Lines lines_;  // Last, so that its thread ends first.
};

}  // namespace bucketred::liveness
