#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

namespace bucketred {

// A thread that runs tasks in the order in which any thread posts them. A task must not throw.
class Worker {
 public:
  Worker() : thread_([queue = queue_] { serve(*queue); }) {}

  // It waits for the tasks, unless it is one of them that destroys it.
  ~Worker() {
    post(nullptr);
    if (thread_.joinable()) is_current() ? thread_.detach() : thread_.join();
  }

  // The thread will end by itself, if its tasks ever do.
  void abandon() { thread_.detach(); }

  void post(std::function<void()> task) {
    const std::lock_guard lock(queue_->mutex);
    queue_->tasks.push_back(std::move(task));
    queue_->changed.notify_all();
  }

  void wait_until_idle() {
    std::unique_lock lock(queue_->mutex);
    queue_->changed.wait(lock, [&] { return queue_->tasks.empty(); });
  }

  bool becomes_idle(std::chrono::seconds timeout) {
    std::unique_lock lock(queue_->mutex);
    return queue_->changed.wait_for(lock, timeout, [&] { return queue_->tasks.empty(); });
  }

 private:
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> tasks;  // The one under way stays in, emptied.
  };

  bool is_current() const { return thread_.get_id() == std::this_thread::get_id(); }

  static void serve(Queue& queue) {
    std::unique_lock lock(queue.mutex);
    for (;;) {
      queue.changed.wait(lock, [&] { return !queue.tasks.empty(); });
      std::function<void()> task = std::exchange(queue.tasks.front(), nullptr);
      if (!task) return;
      lock.unlock();
      task();
      task = nullptr;  // What it holds may need the GIL to go.
      lock.lock();
      queue.tasks.pop_front();
      queue.changed.notify_all();
    }
  }

  const std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::thread thread_;
};

}  // namespace bucketred
