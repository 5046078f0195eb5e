#pragma once

#include <condition_variable>
#include <deque>

#include "monitor/heartbeat_links.h"
#include "monitor/rank_status.h"

namespace bucketred::monitor {

// HeartbeatLinks whose news a thread of Python's collects.
class Mailbox final : private HeartbeatLinks::Listener {
 public:
  static constexpr uint32_t kLoss = 0;  // Its detail is a HeartbeatLinks::Cause.

  Mailbox(uint64_t secret, uint64_t token, Seconds timeout)
      : lines_(secret, token, timeout, *this) {}

  HeartbeatLinks& lines() { return lines_; }
  const std::shared_ptr<RankStatus>& rank_status() const { return rank_status_; }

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
  void on_loss(uint64_t token, HeartbeatLinks::Cause cause) override {
    post({kLoss, static_cast<uint32_t>(cause), token, 0});
  }

  void on_message(const Message& message) override { post(message); }
  std::string answer() override { return rank_status_->tell(); }

  const std::shared_ptr<RankStatus> rank_status_ = std::make_shared<RankStatus>();
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<Message> news_;
  HeartbeatLinks lines_;  // Last, so that its thread ends first.
};

}  // namespace bucketred::monitor
