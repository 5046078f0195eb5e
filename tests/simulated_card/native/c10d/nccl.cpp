#include "c10d/nccl.h"

#include <c10/core/DeviceGuard.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "aten/tensors.h"
#include "c10d/work.h"
#include "card/findings.h"
#include "card/memory.h"

namespace simulated_card {
namespace {

std::vector<at::Tensor> tensors_of(const std::vector<Call>& calls) {
  std::vector<at::Tensor> tensors;
  for (const Call& call : calls) {
    for (const Transfer& each : call.transfers) {
      if (each.sent.defined()) tensors.push_back(each.sent);
      if (each.received.defined()) tensors.push_back(each.received);
    }
  }
  return tensors;
}

}  // namespace

Nccl::Nccl(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
           c10::intrusive_ptr<NcclOptions> options)
    : Backend(rank, size),
      store_(std::move(store)),
      options_(std::move(options)),
      waits_block_(c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT"}, false)) {}

Nccl::~Nccl() {
  for (const auto& [key, each] : communicators_) each->end_kernels();
}

c10::intrusive_ptr<c10d::Backend> Nccl::split(const c10::intrusive_ptr<c10d::Store>& store,
                                              const std::vector<int>& ranks,
                                              const c10::intrusive_ptr<Options>& options) {
  const auto mine = std::ranges::find(ranks, rank_);
  if (mine == ranks.end()) return {};
  auto part = c10::make_intrusive<Nccl>(store, mine - ranks.begin(), ranks.size(),
                                        c10::dynamic_intrusive_pointer_cast<NcclOptions>(options));
  part->eagerConnectSingleDevice(bound_device_id_.value());
  return part;
}

void Nccl::eagerConnectSingleDevice(at::Device device) {
  communicator_for(device, std::nullopt);
  is_eager_ = true;
}

bool Nccl::is_connected() { return !communicators().empty(); }

// It reaches only the communicators that torch has got hold of. A blocking one that is still
// connecting is not among them, and a later collective may connect a new one.
void Nccl::abort() {
  if (was_shut_down_ && !was_aborted_) {
    report("use after destroy: abort on group " + name() + ", whose communicator NCCL has freed.");
  }
  was_aborted_ = true;
  for (const auto& each : communicators()) {
    const bool is_reached = !each->is_connecting() || options_->config.blocking == 0;
    is_reached ? each->abort() : each->end_kernels();
  }
}

void Nccl::shutdown() {
  for (const auto& each : communicators()) each->destroy();
  was_shut_down_ = true;
}

Nccl::Handle Nccl::endCoalescing() {
  const Batch batch = std::exchange(batch_, std::nullopt).value();
  return batch.calls.empty() ? Handle() : launch(batch);
}

Nccl::Handle Nccl::submit(Batch batch) {
  if (!batch_) return launch(batch);
  batch_->calls.insert(batch_->calls.end(), batch.calls.begin(), batch.calls.end());
  batch_->is_async = batch.is_async;
  return {};
}

Nccl::Handle Nccl::launch(const Batch& batch, std::optional<int> only_peer) {
  Tensors tensors = tensors_of(batch.calls);
  const at::Device device = tensors.at(0).device();
  for (const at::Tensor& each : tensors) {
    TORCH_CHECK_VALUE(each.device() == device, "Expecting all tensors on the same device");
  }
  const auto is_collective = [](const Call& call) {
    return call.transfers.front().kind == Transfer::Kind::collective;
  };
  const bool has_collective = std::ranges::any_of(batch.calls, is_collective);
  collectives_ += has_collective;

  const c10::DeviceGuard guard(device);
  const std::shared_ptr<Communicator> communicator = communicator_for(device, only_peer);
  const Stream stream = batch.is_async ? communicator->own_stream() : current_stream();
  if (batch.is_async) order_after(stream, record(current_stream()));
  const auto watchdog = waits_block_ ? std::nullopt : std::optional<Seconds>(options_->timeout);
  Clock end = communicator->launch(batch.calls, stream, watchdog);
  if (!batch.is_async) {
    if (batch.is_barrier) host_waits(end, "barrier", /*is_avoidable=*/true);
    return {};
  }
  if (!has_collective) {
    for (const at::Tensor& each : std::exchange(tensors, {})) {
      record_stream(each.storage().data(), stream);
    }
  }
  return c10::make_intrusive<Work>(communicator, std::move(end), std::move(tensors), batch.outputs,
                                   Work::Terms{waits_block_, batch.is_barrier, options_->timeout});
}

// There is one for each card that the group is used on. Ranks pair them in the order of first use.
std::shared_ptr<Communicator> Nccl::communicator_for(at::Device device,
                                                     std::optional<int> only_peer) {
  TORCH_CHECK_WITH(DistBackendError, bound_device_id_.value_or(device) == device, "A tensor is on ",
                   device, ", and the group is bound to ", *bound_device_id_);
  const std::string key =
      only_peer ? c10::str(std::min(rank_, *only_peer), ":", std::max(rank_, *only_peer))
                : device.str();
  std::unique_lock lock(mutex_);
  last_device_ = device;
  if (const auto found = communicators_.find(key); found != communicators_.end()) {
    return found->second;
  }
  if (was_shut_down_) {
    const std::string text = "use after destroy: group " + name() + " would connect again.";
    report(text);
    C10_THROW_ERROR(DistBackendError, text);
  }
  const int rank = only_peer ? rank_ > *only_peer : rank_, size = only_peer ? 2 : size_;
  const auto made = std::make_shared<Communicator>(name(), device.index(), rank, size);
  communicators_[key] = made;
  const std::string store_key = only_peer ? key : std::to_string(connected_for_all_++);
  lock.unlock();
  made->connect(*store_, store_key, options_->timeout);
  return made;
}

std::vector<std::shared_ptr<Communicator>> Nccl::communicators() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Communicator>> all;
  for (const auto& [key, each] : communicators_) all.push_back(each);
  return all;
}

std::string Nccl::name() const { return "'" + options_->group_name + "'"; }

}  // namespace simulated_card
