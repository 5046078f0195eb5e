#include "replicate/stock_hook.h"

#include <c10/core/Event.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <bit>

#include "comm/foreign.h"
#include "kernels/pack.h"
#include "reducer/scaling.h"
#include "reducer/sparse.h"
#include "reducer/streams.h"
#include "replicate/blocks.h"

namespace bucketred {
namespace {

void move_ranges(kernels::Mode mode, const at::Tensor& buffer, const at::Tensor& wire,
                 const std::vector<Extent>& ranges, double scale) {
  static constexpr int64_t kOrder[] = {0};
  std::vector<at::Tensor> parts;
  parts.reserve(ranges.size());
  std::vector<kernels::Piece> pieces;
  for (const auto [offset, numel] : ranges) {
    pieces.push_back({&parts.emplace_back(buffer.narrow(0, offset, numel)), offset, numel, kOrder});
  }
  kernels::move(mode, pieces, wire, scale);
}

// Returns a stream that has waited for the work that is on the device's current one.
c10::Stream branch_off(c10::Device device) {
  const c10::impl::VirtualGuardImpl streams(device.type());
  const c10::Stream side = streams.getStreamFromGlobalPool(device);
  c10::Event event(device.type());
  event.record(streams.getStream(device));
  event.block(side);
  return side;
}

}  // namespace

// One bucket on its way.
struct StockHook::Passage {
  StockBucket bucket;
  Done done;
  at::Tensor wire;               // The buffer itself, if the transport can sum that.
  std::optional<Blocks> blocks;  // Unless it is sparse.
  uint64_t fingerprint = 0;
  std::optional<c10::Stream> stream;

  int counted = 0;
  double scale = 1;  // What is left to do after the sum.
  std::vector<std::unique_ptr<Work>> flights;
  std::exception_ptr error;
};

StockHook::StockHook(std::unique_ptr<Transport> transport, std::optional<at::ScalarType> wire)
    : transport_(std::move(transport)), wire_(wire) {}

StockHook::~StockHook() = default;

void StockHook::submit(StockBucket bucket, Done done) {
  const c10::Device device = bucket.buffer.device();
  std::shared_ptr<Passage> passage = scale(std::move(bucket), std::move(done));
  const auto known = is_ordered_.find(device.type());
  if (known != is_ordered_.end() && !known->second) {
    return launcher_.post([this, passage = std::move(passage)]() mutable {
      launch(*passage);
      lander_.post([passage = std::move(passage), mutex = reporting_] { land(*passage, *mutex); });
    });
  }
  // The first bucket on a type of device opens its communicator, so it goes this way too.
  foreign::announce({{"comm hook", transport_->size()}, !device.is_cpu()});
  launcher_.wait_until_idle();
  launch(*passage);
  if (!passage->error) is_ordered_[device.type()] = transport_->is_ordered(device);
  land(*passage, *reporting_);
}

bool StockHook::finish_or_abandon() {
  constexpr std::chrono::seconds kPatience(1);
  if (launcher_.becomes_idle(kPatience) && lander_.becomes_idle(kPatience)) return true;
  std::ignore = reporting_->try_lock_for(kPatience);
  return false;
}

std::shared_ptr<StockHook::Passage> StockHook::scale(StockBucket bucket, Done done) {
  const c10::NoGradGuard no_grad;
  auto passage = std::make_shared<Passage>();
  const at::Tensor buffer = passage->wire = bucket.buffer;
  if (!buffer.is_sparse()) {
    std::vector<Extent> ranges = passage->blocks.emplace(buffer).spans();
    const at::ScalarType type = wire_ && buffer.is_floating_point() ? *wire_ : buffer.scalar_type();
    if (type != buffer.scalar_type() || !transport_->can_use(buffer)) {
      passage->wire = transport_->allocate(buffer.numel(), type, buffer.device());
      ranges = {{0, buffer.numel()}};
    }
    const Scaling scaling = Scaling::around_sum(type, transport_->size());
    move_ranges(kernels::Mode::pack, buffer, passage->wire, ranges, scaling.before);
    passage->scale = scaling.after;
  }
  if (!buffer.is_cpu()) passage->stream = branch_off(buffer.device());
  passage->fingerprint = fingerprint(bucket, passage->wire.scalar_type());
  passage->bucket = std::move(bucket);
  passage->done = std::move(done);
  return passage;
}

void StockHook::compare(Passage& passage) {
  constexpr size_t kBits = std::tuple_size_v<decltype(Blocks::bits)>, kRanks = 2 + kBits;
  const int rank = transport_->rank(), size = transport_->size();
  std::vector<uint64_t> words(kRanks + (size + 63) / 64);
  words[0] = passage.fingerprint;
  words[1] = ~passage.fingerprint;
  if (passage.blocks) std::ranges::copy(passage.blocks->bits, &words[2]);
  words[kRanks + rank / 64] = uint64_t{passage.bucket.is_uncounted} << rank % 64;
  transport_->channel().all_reduce_or({"a bucket of allreduce_hook"}, words);
  if (words[0] & words[1]) {
    throw explain_difference(passage.bucket, passage.wire.scalar_type(), transport_->channel());
  }
  if (passage.blocks) std::copy_n(&words[2], kBits, passage.blocks->bits.begin());
  passage.counted = size;
  for (uint64_t word : std::span(words).subspan(kRanks)) passage.counted -= std::popcount(word);
}

void StockHook::launch(Passage& passage) {
  // After a mismatch, ranks may have different numbers of buckets left in this backward.
  if (passage.bucket.index == 0 && can_recover_) error_ = nullptr;
  if ((passage.error = error_)) return;
  try {
    const c10::NoGradGuard no_grad;
    const c10::OptionalStreamGuard on_side_stream(passage.stream);
    compare(passage);
    at::Tensor& wire = passage.wire;
    Streams::use(passage.bucket.buffer);
    Streams::use(wire);
    if (passage.blocks) {
      passage.scale *= static_cast<double>(transport_->size()) / passage.counted;
      for (const auto [offset, numel] : passage.blocks->spans()) {
        passage.flights.push_back(transport_->sum(wire.narrow(0, offset, numel)));
      }
      return;
    }
    const SparseTerm term{wire, wire.sizes(), wire.scalar_type(), wire.device()};
    int64_t bytes = 0;
    MemoryCheck memory;
    wire = sum_sparse({&term, 1}, 1.0 / passage.counted, *transport_, memory, bytes).front();
    memory.check("bucketred.attach(ddp) can skip such a step and go on.");
    if (wire.defined()) return;
    throw Error(Error::Kind::mismatch,
                c10::str("The ranks' gradients in bucket ", passage.bucket.index,
                         " have different numbers of sparse dimensions. bucketred.attach(ddp) can "
                         "average those."));
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    can_recover_ = ours && ours->kind() == Error::Kind::mismatch;
    passage.error = error_ = std::current_exception();
  }
}

void StockHook::land(Passage& passage, std::timed_mutex& reporting) {
  const c10::NoGradGuard no_grad;
  const c10::OptionalStreamGuard on_side_stream(passage.stream);
  const at::Tensor& buffer = passage.bucket.buffer;
  try {
    for (const auto& flight : passage.flights) flight->wait();
    if (!passage.error && passage.blocks && (passage.scale != 1 || !passage.wire.is_same(buffer))) {
      move_ranges(kernels::Mode::unpack, buffer, passage.wire, passage.blocks->spans(),
                  passage.scale);
    }
  } catch (const std::exception&) {
    passage.error = std::current_exception();
  }
  const std::lock_guard lock(reporting);
  passage.done(passage.blocks ? buffer : passage.wire, passage.error);
}

}  // namespace bucketred
