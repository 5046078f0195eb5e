#include "comm/communicator.h"

#include <ATen/ThreadLocalPythonObjects.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <semaphore>
#include <thread>

#include "core/error.h"
#include "monitor/wait.h"

namespace bucketred {
namespace {

using namespace std::chrono_literals;

constexpr char kWeightsLost[] =
    " Its slice of these weights has gone with it. If some ranks go on reading a sharded model "
    "after others are done, end the script with torch.distributed.barrier().";

constexpr auto kGloo = c10d::ProcessGroup::GLOO;

void close_sockets(c10d::Backend& gloo) {
  constexpr int kUnusedTag = 0x7b000000;
  const std::string_view names = getenv("GLOO_SOCKET_IFNAME") ? getenv("GLOO_SOCKET_IFNAME") : "";
  // Gloo spreads tags over the interfaces.
  for (int number = 0; number <= std::ranges::count(names, ',') && gloo.getSize() > 1; ++number) {
    try {
      std::vector<at::Tensor> nothing{at::empty({1}, at::kByte)};
      gloo.recvAnysource(nothing, kUnusedTag + number)->wait(1ms);
    } catch (const std::exception&) {
    }
  }
}

}  // namespace

void sever(c10d::ProcessGroup& group) {
  if (group.getBackendType() == kGloo) return close_sockets(*group.getDefaultBackend());
  for (const c10::Device device : group.getDeviceTypes()) {
    if (!device.is_cpu()) continue;
    const auto beside = group.getBackend(device.type());
    if (beside->getBackendName() == "gloo") close_sockets(*beside);
  }
}

// A Gloo collective keeps a copy of the launching thread's state, where backward has put a Python
// object. Gloo's thread would need the GIL to free it, and aborts the process if the interpreter is
// exiting by then. So the object is hidden from the back end.
template <typename Action>
auto Communicator::call(const Action& action) {
  using Objects = at::impl::ThreadLocalPythonObjects;
  const auto restore =
      c10::make_scope_exit([saved = Objects::get_state()] { Objects::set_state(saved); });
  Objects::set_state({});
  try {
    return action();
  } catch (const std::exception& error) {
    abort_signal_->check_not_interrupted();
    const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
    const std::string said = from_torch ? from_torch->what_without_backtrace() : error.what();
    std::string message = abort_signal_->describe_loss();
    if (purpose_ == Purpose::rounds) abort_signal_->give_up();
    const std::string detail = message.empty() ? " The back end said: " + said : "";
    if (message.empty()) {
      message = "A rank has died, or did not reach this round before the process group's timeout.";
    }
    message += purpose_ == Purpose::rounds ? abort_signal_->advice() : kWeightsLost;
    throw Error(Error::Kind::peer_lost, message + detail);
  }
}

struct Communicator::Collective {
  // Whoever drops a group waits for its collectives, so that is left to a thread.
  ~Collective() {
    if (has_finished) return;
    if (communicator->aborter_) communicator->aborter_->keep(std::move(work));
    if (!work || !communicator->gloo_ || work->isCompleted()) return;
    std::thread([gloo = communicator->gloo_, work = std::move(work)] {
      try {
        work->wait();
      } catch (const std::exception&) {
      }
    }).detach();
  }

  const std::shared_ptr<Communicator> communicator;
  TorchWork work;
  bool has_finished = false;
};

void Communicator::await_future(c10d::Work& work) {
  const auto future = work.getFuture();
  const auto ended = std::make_shared<std::counting_semaphore<>>(0);
  future->addCallback([ended](c10::ivalue::Future&) { ended->release(); }, /*uses_future=*/false);
  const AbortSignal::Hook hook(*abort_signal_, [&] { ended->release(); });
  monitor::Wait wait(abort_signal_, [&] { ended->release(); });
  while (!future->completed() && !abort_signal_->is_aborted()) {
    ended->acquire();
    wait.run_signal_handler();
  }
  abort_signal_->check_not_interrupted();
  if (!future->completed()) abort_signal_->check();
}

Communicator::Communicator(c10::intrusive_ptr<c10d::ProcessGroup> group,
                           std::shared_ptr<AbortSignal> abort_signal, Purpose purpose,
                           std::shared_ptr<Aborter> aborter)
    : gloo_(group->getBackendType() == kGloo ? group->getDefaultBackend() : nullptr),
      abort_signal_(std::move(abort_signal)),
      aborter_(std::move(aborter)),
      purpose_(purpose),
      rank_(group->getRank()),
      size_(group->getSize()) {
  if (purpose != Purpose::point_to_point) group_ = std::move(group);
  if (gloo_) hook_.emplace(*abort_signal_, [this] { close_sockets(*gloo_); });
}

Work Communicator::launch(c10::function_ref<TorchWork(c10d::ProcessGroup&)> collective,
                          bool has_future) {
  TorchWork work = call([&] {
    abort_signal_->check();
    const auto held = aborter_ ? aborter_->lock_for_call() : std::unique_lock<std::timed_mutex>();
    return collective(*group_);
  });
  const std::shared_ptr<Collective> launched(new Collective{shared_from_this(), std::move(work)});
  return Work([this, launched, has_future] {
    call([&, &work = *launched->work] {
      if (gloo_ && has_future && !work.isCompleted()) await_future(work);
      const monitor::Wait wait(abort_signal_);
      if (aborter_ && aborter_->waits_on_host())
        return aborter_->wait_on_host(work, *abort_signal_);
      work.wait();
    });
    launched->has_finished = true;
  });
}

Work Communicator::transfer(TorchWork work) {
  return Work([this, alive = shared_from_this(), work = std::move(work)] {
    call([&] {
      const AbortSignal::Hook hook(*abort_signal_, [&] { work->abort(); });
      monitor::Wait wait(abort_signal_, [&] { work->abort(); });
      // An abort ends one wait, and leaves the transfer as it is.
      while (!(hook.came_too_late() ? work->wait(1ms) : work->wait())) {
        wait.run_signal_handler();
        abort_signal_->check();
      }
    });
  });
}

Work Communicator::send(const at::Tensor& message, int target, int tag) {
  std::vector<at::Tensor> one{message};
  return transfer(call([&] { return gloo_->send(one, target, tag); }));
}

Work Communicator::receive(const at::Tensor& message, int source, int tag) {
  std::vector<at::Tensor> one{message};
  return transfer(call([&] { return gloo_->recv(one, source, tag); }));
}

int Communicator::receive_from_any(const at::Tensor& message, int tag) {
  constexpr std::chrono::hours kCentury(24 * 365 * 100);
  return call([&] {
    std::vector<at::Tensor> one{message};
    const TorchWork work = gloo_->recvAnysource(one, tag);
    const AbortSignal::Hook hook(*abort_signal_, [&] { work->abort(); });
    if (hook.came_too_late() || !work->wait(kCentury)) abort_signal_->check();
    return work->sourceRank();
  });
}

}  // namespace bucketred
