#include "c10d/communicator.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <c10/util/ScopeExit.h>

#include <sstream>
#include <thread>

#include "aten/tensors.h"
#include "card/findings.h"
#include "card/process.h"
#include "card/streams.h"

namespace simulated_card {
namespace {

using namespace std::chrono_literals;

constexpr size_t kLargestForTree = 1 << 20;

std::atomic<bool> aborts_are_held = false;
std::atomic<int> communicators_made = 0;

// Two ranks with the same answer share a card, as NCCL sees it.
std::string identity_of(int card) {
  std::istringstream visible(getenv("CUDA_VISIBLE_DEVICES") ? getenv("CUDA_VISIBLE_DEVICES") : "");
  std::string physical = std::to_string(card), entry;
  for (int i = 0; std::getline(visible, entry, ','); ++i) physical = i == card ? entry : physical;
  return c10::str(getenv("NCCL_HOSTID") ? getenv("NCCL_HOSTID") : "host", "/", physical);
}

void reduce_into(const at::Tensor& total, const at::Tensor& term, const c10d::ReduceOp& op) {
  if (op == c10d::ReduceOp::MAX) {
    total.copy_(at::maximum(total, term));
  } else if (op == c10d::ReduceOp::MIN) {
    total.copy_(at::minimum(total, term));
  } else if (op == c10d::ReduceOp::PRODUCT) {
    total.mul_(term);
  } else {
    total.add_(term);
  }
}

}  // namespace

void hold_aborts(bool holds) { aborts_are_held = holds; }

Communicator::Communicator(std::string group, int card, int rank, int size)
    : group_(std::move(group)),
      rank_(rank),
      size_(size),
      own_stream_(stream_from_pool(card, StreamPool::communicators)),
      fabric_(Fabric::of(card)) {}

// Rank 0 publishes an id that holds its address. All ranks call there, and get the list of all.
void Communicator::connect(c10d::Store& store, const std::string& key, Seconds timeout) {
  const auto done = c10::make_scope_exit([&] { is_connecting_ = false; });
  count("communicators");
  if (rank_ == 0) {
    id_ = c10::str(fabric_.address(), "/", communicators_made++);
    store.set(key, id_);
  } else {
    without_gil([&] { id_ = store.get_to_str(key); });
  }
  const std::string me =
      c10::str(rank_, " ", fabric_.address(), " ", identity_of(own_stream_.card));
  fabric_.tell(id_.substr(0, id_.find('/')), {id_, "hello", {}, {}, me});
  if (rank_ == 0) {
    std::vector<Message> hellos;
    std::string all;
    for (int i = 0; i < size_; ++i)
      all += hellos.emplace_back(await("hello", timeout)).payload + "\n";
    for (const Message& each : hellos) fabric_.tell(each.sender, {id_, "members", {}, {}, all});
  }
  std::istringstream members(await("members", timeout).payload);
  std::vector<std::string> peers(size_);
  std::set<std::string> cards;
  std::string card;
  for (int rank; members >> rank >> peers.at(rank) && std::getline(members, card);) {
    TORCH_CHECK_WITH(DistBackendError, cards.insert(card).second,
                     "NCCL error: invalid usage. Duplicate GPU detected: two ranks of group ",
                     group_, " are on", card, ".");
    if (std::ssize(cards) == size_) break;
  }
  peers_ = std::move(peers);
  stall(own_stream_.card);  // It allocates its buffers.
}

Message Communicator::await(const char* channel, Seconds timeout) {
  const auto began = std::chrono::steady_clock::now();
  const Seconds limit = std::min(timeout, patience());
  std::optional<Message> message;
  without_gil([&] {
    while (!(message = fabric_.take(id_, channel))) {
      const auto waited = std::chrono::steady_clock::now() - began;
      if (waited > limit) return;
      std::this_thread::sleep_for(waited < 20ms ? 200us : 5ms);
    }
  });
  if (message) return std::move(*message);
  const std::string text = c10::str("hang: rank ", rank_, " of group ", group_, " has waited ",
                                    limit.count(), " s for the others to connect.");
  if (!is_abandoned_) report(text);
  C10_THROW_ERROR(DistBackendError, text);
}

Clock Communicator::launch(const std::vector<Call>& calls, Stream stream,
                           std::optional<Seconds> watchdog) {
  const std::string name = calls.size() == 1 ? calls.front().name : "coalesced";
  const std::string problem = error(name.c_str());
  TORCH_CHECK_WITH(DistBackendError, problem.empty(), problem);
  {
    const auto lock = lock_cards();
    order_after(stream, last_kernel_);  // NCCL orders a communicator's kernels, on any streams.
  }
  const InsideCard inside;
  const Launch launch(stream, "collectives", name);
  const auto progress = std::make_shared<Progress>();
  std::shared_ptr<Pending> pending(new Pending{launch.moment(), {}, {}, progress, {}});
  Kernel kernel{id_, {}, {}, watchdog, progress};
  for (const Call& call : calls) {
    kernel.label +=
        c10::str(kernel.label.empty() ? "" : " and ", call.name, "(", call.arguments, ")");
    for (const Transfer& each : call.transfers) {
      if (each.sent.defined()) touch(launch, each.sent, /*writes=*/false);
      if (each.received.defined()) touch(launch, each.received, /*writes=*/true);
      if (each.received.defined()) pending->written.push_back(span_of(each.received));
      kernel.exchanges.push_back(exchange_for(call, each));
    }
  }
  kernel.label += c10::str(" of rank ", rank_, " in group ", group_);
  for (const Call& call : calls) {  // This is what an abort leaves.
    for (const Transfer& each : call.transfers) {
      const bool is_dense = each.received.defined() && each.received.is_contiguous();
      const Span span = is_dense ? span_of(each.received) : Span{};
      if (span.size() > 0) std::memset(on_host(each.received).data_ptr(), 0xff, span.size());
    }
  }
  add_pending(pending);
  fabric_.submit(std::move(kernel));
  const Clock end = record(stream);
  {
    const auto lock = lock_cards();
    last_kernel_ = end;
  }
  if (connects_algorithm(calls)) progress->await(Progress::State::ended);
  return end;
}

Exchange Communicator::exchange_for(const Call& call, const Transfer& transfer) const {
  Exchange exchange{peers_.at(transfer.peer), transfer.peer, {}, {}, {}};
  // A send ends only once its receive has begun, as it does when it outgrows NCCL's buffers.
  if (transfer.kind == Transfer::Kind::collective) {
    exchange.sent.channel = exchange.awaited_channel = "collective";
    exchange.sent.signature = call.name + call.arguments;
  } else {
    exchange.sent.channel = transfer.kind == Transfer::Kind::send ? "data" : "ready";
    exchange.awaited_channel = transfer.kind == Transfer::Kind::send ? "ready" : "data";
  }
  if (transfer.sent.defined() && transfer.sent.numel() > 0) {
    const at::Tensor sent = on_host(transfer.sent).contiguous();
    exchange.sent.payload.assign(static_cast<const char*>(sent.const_data_ptr()), sent.nbytes());
  }
  const at::Tensor target = transfer.received.defined() ? on_host(transfer.received) : at::Tensor();
  exchange.land = [target, op = transfer.reduction, peer = transfer.peer,
                   size = size_](std::string& payload) {
    if (payload.size() != (target.defined() ? target.nbytes() : 0)) return false;
    if (payload.empty()) return true;
    const InsideCard inside;
    const c10::InferenceMode may_write_to_any_tensor(target.is_inference());
    const at::Tensor theirs = at::from_blob(payload.data(), target.sizes(), target.options());
    const bool is_mean = op && *op == c10d::ReduceOp::AVG;
    if (is_mean && target.is_floating_point()) theirs.mul_(1.0 / size);
    op&& peer > 0 ? reduce_into(target, theirs, *op) : void(target.copy_(theirs));
    if (is_mean && !target.is_floating_point() && peer == size - 1) target.div_(size, "trunc");
    return true;
  };
  return exchange;
}

// NCCL connects the rings, the trees and each pair of ranks when a launch first needs them, and
// holds that launch until its peers make it too.
bool Communicator::connects_algorithm(const std::vector<Call>& calls) {
  const size_t before = connected_algorithms_.size();
  for (const Call& call : calls) {
    for (const Transfer& each : call.transfers) {
      if (each.kind != Transfer::Kind::collective) {
        connected_algorithms_.insert(c10::str(call.name, each.peer));
      } else if (call.name == "all_reduce" && each.sent.nbytes() <= kLargestForTree) {
        connected_algorithms_.insert("tree");
      } else {
        connected_algorithms_.insert(call.name == "all_to_all" ? "pairs" : "ring");
      }
    }
  }
  return connected_algorithms_.size() > before;
}

void Communicator::abort() {
  is_abandoned_ = true;
  const auto wait_while = [](const std::atomic<bool>& condition) {
    while (condition) without_gil([] { std::this_thread::sleep_for(5ms); });
  };
  wait_while(is_connecting_);  // Torch holds the communicator's lock meanwhile.
  if (state_ != State::open) return;
  count("aborts");
  end_kernels();
  wait_while(aborts_are_held);
  await_kernels();
}

void Communicator::end_kernels() {
  is_abandoned_ = true;
  State expected = State::open;
  if (is_in_bad_fork() || is_connecting_) return;
  if (state_.compare_exchange_strong(expected, State::aborted)) fabric_.abort(id_, peers_);
}

void Communicator::destroy() {
  if (state_ != State::open || is_connecting_) return;
  await_kernels();
  state_ = State::destroyed;
  fabric_.abort(id_, peers_);
}

// Then it frees its buffers, which waits for the kernels of all other communicators too.
void Communicator::await_kernels() {
  auto lock = lock_cards();
  const Clock last = last_kernel_;
  lock.unlock();
  try {
    host_waits(last, "closing a communicator", /*is_avoidable=*/false);
    stall(own_stream_.card);
  } catch (const c10::DistBackendError&) {  // It has been reported.
  }
}

std::string Communicator::error(const char* use) const {
  if (state_ == State::destroyed) {
    report(c10::str("use after destroy: ", use, " on group ", group_,
                    ", whose communicator NCCL has freed."));
  }
  if (std::string failure = fabric_.failure_of(id_); !failure.empty()) return failure;
  if (state_ == State::open && !peers_.empty()) return {};
  return c10::str("NCCL communicator was aborted on rank ", rank_, ".");
}

}  // namespace simulated_card
