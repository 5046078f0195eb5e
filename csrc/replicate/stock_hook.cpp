#include "replicate/stock_hook.h"

#include <ATen/ceil_div.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/hash.h>

#include <bit>
#include <cstring>

#include "comm/foreign.h"
#include "comm/packer.h"
#include "comm/streams.h"
#include "core/descriptor.h"
#include "core/error.h"
#include "reducer/sparse.h"

namespace bucketred {
namespace {

// The bucket as a whole, then a line for each of its tensors.
std::string describe(const StockBucket& bucket, at::ScalarType wire) {
  const at::Tensor& buffer = bucket.buffer;
  const auto name_of = [](auto type) { return std::string(c10::getDtypeNames(type).first); };
  std::string text = c10::str(
      "bucket ", bucket.index, bucket.is_last ? ", the last, with " : " with ", buffer.numel(),
      buffer.is_sparse() ? " sparse " : " ", name_of(buffer.scalar_type()), " elements in ",
      bucket.parameters.size(), bucket.parameters.size() == 1 ? " tensor" : " tensors");
  const std::string device = c10::DeviceTypeName(buffer.device().type(), /*lower_case=*/true);
  if (!buffer.is_cpu()) text += " in " + device + " memory";
  if (wire != buffer.scalar_type()) text += ", reduced in " + name_of(wire);
  for (size_t number = 0; number < bucket.parameters.size(); ++number) {
    const at::Tensor& parameter = bucket.parameters[number];
    text += c10::str("\nshape ", name_shape(parameter.sizes()));
    if (parameter.layout() == at::kStrided && !parameter.is_contiguous()) {
      text += " and strides " + name_shape(parameter.strides());
    }
    text += c10::str(" for tensor ", number, " of bucket ", bucket.index);
  }
  return text;
}

// Equal on ranks whose buckets can be summed in type `wire`. Stock DDP lays a gradient out as its
// parameter is, so strides matter too.
uint64_t fingerprint(const StockBucket& bucket, at::ScalarType wire) {
  uint64_t hash = 0;
  const auto add = [&](auto value) {
    hash = c10::twang_mix64(hash + static_cast<uint64_t>(value));
  };
  add(bucket.index), add(bucket.is_last), add(wire);
  add(bucket.buffer.scalar_type()), add(bucket.buffer.layout()), add(bucket.buffer.device().type());
  add(bucket.buffer.numel());
  for (const at::Tensor& parameter : bucket.parameters) {
    add(parameter.dim());
    const bool has_strides = parameter.layout() == at::kStrided && !parameter.is_contiguous();
    for (int64_t dim = 0; dim < parameter.dim(); ++dim) {
      add(parameter.size(dim));
      if (has_strides) add(parameter.stride(dim));
    }
  }
  return hash;
}

// Names the first line in which the ranks' descriptions differ, alike on all. Collective.
Error explain_difference(const StockBucket& bucket, at::ScalarType wire, ControlChannel& channel) {
  const std::vector<Answer> answers =
      all_gather_bytes(channel, {"the report of buckets that differ"}, describe(bucket, wire));
  constexpr size_t kShown = 4;
  const std::string& first = answers.front().text;
  size_t alike = first.size();
  for (const Answer& answer : answers) {
    alike = std::min<size_t>(alike, std::ranges::mismatch(first, answer.text).in1 - first.begin());
  }
  const size_t start = alike == 0 ? 0 : first.rfind('\n', alike - 1) + 1;
  std::string message = "The ranks' gradient buckets differ:";
  for (size_t i = 0; i < std::min(answers.size(), kShown); ++i) {
    const std::string& text = answers[i].text;
    message += (i > 0 ? "; " : " ") + text.substr(start, text.find('\n', start) - start) + " on " +
               name_ranks(answers[i].ranks);
  }
  return {Error::Kind::mismatch,
          message +
              ". Give every rank the same trainable parameters, bucket_cap_mb and HookState. "
              "bucketred.attach(ddp) names the parameter, and lets strides and requires_grad "
              "differ."};
}

// A stock bucket's elements have the same offsets in `wire`.
Packer packer_of(const at::Tensor& buffer, const at::Tensor& wire, Scaling scaling,
                 const std::vector<Extent>& ranges) {
  Packer packer(wire, scaling);
  for (const Extent range : ranges) packer.add_run(buffer, range.offset, range);
  return packer;
}

}  // namespace

// Which parts of a flat bucket hold anything but zeros. Stock DDP fills the places of unused
// parameters with zeros, and a long stretch of those on every rank need not travel.
class NonzeroBlocks {
 public:
  // It looks at CPU memory only. A block costs one read of a few bytes, unless it is all zeros.
  explicit NonzeroBlocks(const at::Tensor& buffer)
      : numel_(buffer.numel()), width_(buffer.element_size()) {
    constexpr int64_t kUnit = 1 << 16;  // Elements.
    const int64_t most_blocks = buffer.is_cpu() ? 64 * std::ssize(bits) : 1;
    block_numel_ = kUnit * std::max<int64_t>(1, at::ceil_div(numel_, kUnit * most_blocks));
    for (int64_t block = 0; block * block_numel_ < numel_; ++block) {
      if (buffer.is_cpu()) {
        const auto [offset, numel] = range(block);
        const char* bytes = static_cast<const char*>(buffer.const_data_ptr()) + offset * width_;
        if (bytes[0] == 0 && std::memcmp(bytes, bytes + 1, numel * width_ - 1) == 0) continue;
      }
      bits[block / 64] |= uint64_t{1} << block % 64;
    }
  }

  // Ranges that cover all set blocks. A gap is left only where it is worth a further collective.
  std::vector<Extent> spans() const {
    // Gloo moves about this much in the time that it takes to start a collective.
    constexpr int64_t kWorthwhileGapBytes = 2 << 20;
    std::vector<Extent> spans;
    for (int64_t block = 0, end = 0; block * block_numel_ < numel_; ++block) {
      if (!(bits[block / 64] >> block % 64 & 1)) continue;
      const Extent next = range(block);
      if (spans.empty() || (next.offset - end) * width_ >= kWorthwhileGapBytes)
        spans.push_back(next);
      end = next.offset + next.numel;
      spans.back().numel = end - spans.back().offset;
    }
    return spans;
  }

  // One bit a block, whatever the bucket's size, so that ranks can merge them before they know that
  // their sizes agree.
  std::array<uint64_t, 4> bits = {};

 private:
  Extent range(int64_t block) const {
    return {block * block_numel_, std::min(block_numel_, numel_ - block * block_numel_)};
  }

  int64_t numel_, width_, block_numel_;
};

// One bucket, from its submission until its future is completed.
struct StockHook::Job {
  StockBucket bucket;
  Done done;
  at::Tensor wire = bucket.buffer;  // Or a copy, if the transport cannot sum that as it is.
  std::optional<NonzeroBlocks> blocks = {};  // Unless it is sparse.
  uint64_t fingerprint = 0;
  std::optional<c10::Stream> stream = {};
  Scaling scaling = {};
  Work work = {};
  std::exception_ptr error = {};
};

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
  std::shared_ptr<Job> job(new Job{std::move(bucket), std::move(done)});
  const at::Tensor& buffer = job->bucket.buffer;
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
  if (const c10::Device device = buffer.device(); !device.is_cpu()) {
    const c10::impl::VirtualGuardImpl streams(device.type());
    const c10::Stream current = streams.getStream(device);
    job->stream = streams.getStreamFromGlobalPool(device);
    const c10::StreamGuard on_side_stream(*job->stream);
    Streams::wait_for(current, device);
  }
  job->fingerprint = fingerprint(job->bucket, job->wire.scalar_type());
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
