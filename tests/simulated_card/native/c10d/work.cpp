#include "c10d/work.h"

#include <c10/core/StreamGuard.h>

#include <thread>

#include "aten/tensors.h"
#include "card/findings.h"
#include "card/memory.h"
#include "card/process.h"

namespace simulated_card {

Work::Work(std::shared_ptr<Communicator> communicator, Clock end, std::vector<at::Tensor> stash,
           std::vector<at::Tensor> outputs, Terms terms)
    : communicator_(std::move(communicator)),
      terms_(terms),
      end_{std::move(end)},
      stash_(std::move(stash)),
      outputs_(std::move(outputs)) {
  // The future is complete at once, and holds an event on the communicator's stream.
  const c10::Stream stream = to_torch(communicator_->own_stream());
  const c10::StreamGuard guard(stream);
  future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                     std::vector{stream.device()});
  future_->markCompleted(outputs_);
}

// If nobody has waited, the watchdog keeps the tensors until the kernel has ended.
Work::~Work() {
  if (terms_.blocks) return;
  for (const at::Tensor& each : stash_) {
    record_stream(each.storage().data(), communicator_->own_stream());
  }
}

bool Work::isCompleted() {
  if (!exception()) note_error(communicator_->error("a query of a work"));
  return exception() || end_.poll();
}

void Work::synchronize() {
  order_after(current_stream(communicator_->own_stream().card), end_.clock);
  std::vector<at::Tensor> released;
  const std::lock_guard lock(mutex_);
  released.swap(stash_);
}

bool Work::wait(std::chrono::milliseconds timeout) {
  synchronize();
  if (terms_.blocks || timeout != kNoTimeout) {
    poll_until(timeout == kNoTimeout ? terms_.timeout : timeout);
  } else if (terms_.is_barrier) {
    host_waits(record(current_stream(communicator_->own_stream().card)), "barrier", true);
  }
  if (const std::exception_ptr error = exception()) {
    abort();
    std::rethrow_exception(error);
  }
  return true;
}

void Work::note_error(const std::string& text) {
  if (text.empty()) return;
  const std::lock_guard lock(mutex_);
  exception_ = std::make_exception_ptr(C10_BUILD_ERROR(DistBackendError, text));
}

void Work::poll_until(std::chrono::milliseconds timeout) {
  count("syncs", "blocking wait");
  end_.was_polled = true;
  while (!isCompleted()) {
    if (std::chrono::steady_clock::now() - began_ > timeout) {
      return note_error(c10::str("A collective timed out after ", timeout.count(), " ms."));
    }
    without_gil([] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); });
  }
}

}  // namespace simulated_card
