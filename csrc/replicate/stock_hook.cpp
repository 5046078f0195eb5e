#include "replicate/stock_hook.h"

#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <bit>

#include "comm/foreign.h"
#include "comm/packer.h"
#include "comm/streams.h"
#include "reducer/sparse.h"
#include "replicate/nonzero_blocks.h"

namespace bucketred {
namespace {

// A stock bucket's elements have the same offsets in `wire`.
Packer packer_of(const at::Tensor& buffer, const at::Tensor& wire, Scaling scaling,
                 const std::vector<Extent>& ranges) {
  Packer packer(wire, scaling);
  for (const Extent range : ranges) packer.add_run(buffer, range.offset, range);
  return packer;
}

// Returns a stream that has waited for the work that is on the device's current one.
c10::Stream branch_off(c10::Device device) {
  const c10::impl::VirtualGuardImpl streams(device.type());
  const c10::Stream current = streams.getStream(device);
  const c10::StreamGuard on_side_stream(streams.getStreamFromGlobalPool(device));
  Streams::wait_for(current, device);
  return on_side_stream.current_stream();
}

}  // namespace

// One bucket, from its submission until its future is completed.
struct StockHook::Job {
  StockBucket bucket;
  Done done;
  at::Tensor wire;                      // The buffer itself, if the transport can sum that.
  std::optional<NonzeroBlocks> blocks;  // Unless it is sparse.
  uint64_t fingerprint = 0;
  std::optional<c10::Stream> stream;

  Scaling scaling;
  Work work;
  std::exception_ptr error;
};

StockHook::StockHook(std::unique_ptr<Transport> transport, std::optional<at::ScalarType> wire)
    : transport_(std::move(transport)), wire_(wire) {}

StockHook::~StockHook() = default;

void StockHook::submit(StockBucket bucket, Done done) {
  const c10::Device device = bucket.buffer.device();
  std::shared_ptr<Job> job = prepare(std::move(bucket), std::move(done));
  const auto known = is_ordered_.find(device.type());
  if (known != is_ordered_.end() && !known->second) {
    return launcher_.post([this, job = std::move(job)]() mutable {
      launch(*job);
      finisher_.post([job = std::move(job), mutex = reporting_] { finish(*job, *mutex); });
    });
  }
  // The first bucket on a type of device opens its communicator, so it goes this way too.
  foreign::announce({{"comm hook", transport_->size()}, !device.is_cpu()});
  launcher_.wait_until_idle();
  launch(*job);
  if (!job->error) is_ordered_[device.type()] = transport_->is_ordered(device);
  finish(*job, *reporting_);
}

bool StockHook::finish_or_abandon() {
  constexpr std::chrono::seconds kPatience(1);
  if (launcher_.becomes_idle(kPatience) && finisher_.becomes_idle(kPatience)) return true;
  std::ignore = reporting_->try_lock_for(kPatience);
  return false;
}

std::shared_ptr<StockHook::Job> StockHook::prepare(StockBucket bucket, Done done) {
  const c10::NoGradGuard no_grad;
  auto job = std::make_shared<Job>();
  const at::Tensor buffer = job->wire = bucket.buffer;
  if (!buffer.is_sparse()) {
    std::vector<Extent> ranges = job->blocks.emplace(buffer).spans();
    const at::ScalarType type = wire_ && buffer.is_floating_point() ? *wire_ : buffer.scalar_type();
    if (type != buffer.scalar_type() || !transport_->can_use(buffer)) {
      job->wire = transport_->allocate(buffer.numel(), type, buffer.device());
      ranges = {{0, buffer.numel()}};
    }
    job->scaling = Scaling::around_sum(type, transport_->size());
    packer_of(buffer, job->wire, job->scaling, ranges).pack();
  }
  if (!buffer.is_cpu()) job->stream = branch_off(buffer.device());
  job->fingerprint = fingerprint(bucket, job->wire.scalar_type());
  job->bucket = std::move(bucket);
  job->done = std::move(done);
  return job;
}

// Returns the number of ranks that the mean is over.
int StockHook::compare(Job& job) {
  constexpr size_t kBits = std::tuple_size_v<decltype(NonzeroBlocks::bits)>, kRanks = 2 + kBits;
  const int rank = transport_->rank(), size = transport_->size();
  std::vector<uint64_t> words(kRanks + (size + 63) / 64);
  words[0] = job.fingerprint;
  words[1] = ~job.fingerprint;
  if (job.blocks) std::ranges::copy(job.blocks->bits, &words[2]);
  words[kRanks + rank / 64] = uint64_t{job.bucket.is_uncounted} << rank % 64;
  transport_->channel().all_reduce_or({"a bucket of allreduce_hook"}, words);
  if (words[0] & words[1]) {
    throw explain_difference(job.bucket, job.wire.scalar_type(), transport_->channel());
  }
  if (job.blocks) std::copy_n(&words[2], kBits, job.blocks->bits.begin());
  int counted = size;
  for (uint64_t word : std::span(words).subspan(kRanks)) counted -= std::popcount(word);
  return counted;
}

void StockHook::launch(Job& job) {
  // After a mismatch, ranks may have different numbers of buckets left in this backward.
  if (job.bucket.index == 0 && can_recover_) error_ = nullptr;
  if ((job.error = error_)) return;
  try {
    const c10::NoGradGuard no_grad;
    const c10::OptionalStreamGuard on_side_stream(job.stream);
    const int counted = compare(job);
    at::Tensor &buffer = job.bucket.buffer, &wire = job.wire;
    Streams::use(buffer);
    Streams::use(wire);
    if (job.blocks) {
      const std::vector<Extent> spans = job.blocks->spans();
      for (const auto [offset, numel] : spans) {
        job.work.append(transport_->all_reduce(wire.narrow(0, offset, numel)));
      }
      job.scaling.after *= static_cast<double>(transport_->size()) / counted;
      if (job.scaling.after == 1 && wire.is_same(buffer)) return;
      const Packer packer = packer_of(buffer, wire, job.scaling, spans);
      job.work = std::move(job.work).then([packer] { packer.unpack(); });
      return;
    }
    const SparseInput input{wire, wire.sizes(), wire.scalar_type(), wire.device()};
    int64_t bytes = 0;
    MemoryCheck memory;
    wire = sum_sparse({&input, 1}, 1.0 / counted, *transport_, memory, bytes).front();
    memory.check("bucketred.attach(ddp) can skip such a step and go on.");
    if (wire.defined()) return;
    throw Error(Error::Kind::mismatch,
                c10::str("The ranks' gradients in bucket ", job.bucket.index,
                         " have different numbers of sparse dimensions. bucketred.attach(ddp) can "
                         "average those."));
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    can_recover_ = ours && ours->kind() == Error::Kind::mismatch;
    job.error = error_ = std::current_exception();
  }
}

void StockHook::finish(Job& job, std::timed_mutex& reporting) {
  const c10::NoGradGuard no_grad;
  const c10::OptionalStreamGuard on_side_stream(job.stream);
  try {
    job.work.wait();
  } catch (const std::exception&) {
    job.error = std::current_exception();
  }
  const std::lock_guard lock(reporting);
  job.done(job.blocks ? job.bucket.buffer : job.wire, job.error);
}

}  // namespace bucketred
