#include "reducer/stock_hook.h"

#include <c10/core/Event.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/hash.h>

#include <bit>

#include "core/descriptor.h"
#include "core/error.h"
#include "kernels/pack.h"
#include "reducer/scaling.h"
#include "reducer/sparse.h"
#include "reducer/streams.h"

namespace bucketred {
namespace {

using Job = StockHook::Job;

void move_flat(kernels::Mode mode, const at::Tensor& tensor, const at::Tensor& wire, double scale) {
  static constexpr int64_t kOrder[] = {0};
  const kernels::Piece piece{&tensor, 0, tensor.numel(), kOrder};
  kernels::move(mode, {&piece, 1}, wire, scale);
}

// Stock DDP lays a gradient out as its parameter is, so strides matter too.
uint64_t fingerprint(const Job& job, at::ScalarType wire) {
  uint64_t hash = 0;
  const auto add = [&](auto value) {
    hash = c10::twang_mix64(hash + static_cast<uint64_t>(value));
  };
  add(job.index), add(job.is_last), add(wire);
  add(job.buffer.scalar_type()), add(job.buffer.layout()), add(job.buffer.device().type());
  add(job.buffer.numel());
  for (const at::Tensor& parameter : job.parameters) {
    add(parameter.dim());
    const bool has_strides = parameter.layout() == at::kStrided && !parameter.is_contiguous();
    for (int64_t dim = 0; dim < parameter.dim(); ++dim) {
      add(parameter.size(dim));
      if (has_strides) add(parameter.stride(dim));
    }
  }
  return hash;
}

// The bucket as a whole, then a line for each of its tensors.
std::string describe(const Job& job, at::ScalarType wire) {
  const at::Tensor& buffer = job.buffer;
  std::string text = c10::str(
      "bucket ", job.index, job.is_last ? ", the last, with " : " with ", buffer.numel(),
      buffer.is_sparse() ? " sparse " : " ", c10::getDtypeNames(buffer.scalar_type()).first,
      " elements in ", job.parameters.size(), job.parameters.size() == 1 ? " tensor" : " tensors");
  if (!buffer.is_cpu())
    text += " in " + c10::DeviceTypeName(buffer.device().type(), true) + " memory";
  if (wire != buffer.scalar_type())
    text += c10::str(", reduced in ", c10::getDtypeNames(wire).first);
  for (size_t number = 0; number < job.parameters.size(); ++number) {
    const at::Tensor& parameter = job.parameters[number];
    text += c10::str("\nshape ", name_shape(parameter.sizes()));
    if (parameter.layout() == at::kStrided && !parameter.is_contiguous()) {
      text += " and strides " + name_shape(parameter.strides());
    }
    text += c10::str(" for tensor ", number, " of bucket ", job.index);
  }
  return text;
}

// Names the first line in which the ranks' descriptions differ.
Error explain(const std::vector<Answer>& answers) {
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

}  // namespace

// `prepare` is the caller's part. `finish` is called by one thread at a time, in order of
// submission.
class StockHook::Averager {
 public:
  struct Prepared {
    Job job;
    at::Tensor wire;  // Scaled, and the buffer itself if that has the right type.
    uint64_t fingerprint;
    std::shared_ptr<c10::Event> packed;
  };

  Averager(std::unique_ptr<Transport> transport, std::optional<at::ScalarType> wire)
      : transport_(std::move(transport)), wire_(wire) {}

  bool is_ordered(c10::Device device) { return transport_->is_ordered(device); }

  Prepared prepare(Job job) {
    const c10::NoGradGuard no_grad;
    const at::Tensor buffer = job.buffer;
    at::Tensor wire = buffer;
    if (!buffer.is_sparse()) {
      if (wire_ && buffer.is_floating_point() && *wire_ != buffer.scalar_type()) {
        wire = transport_->allocate(buffer.numel(), *wire_, buffer.device());
      }
      move_flat(kernels::Mode::pack, buffer, wire, scaling_of(wire).before);
    }
    std::shared_ptr<c10::Event> packed;
    if (!buffer.is_cpu()) {
      packed = std::make_shared<c10::Event>(buffer.device().type());
      packed->record(
          c10::impl::VirtualGuardImpl(buffer.device().type()).getStream(buffer.device()));
    }
    const uint64_t hash = fingerprint(job, wire.scalar_type());
    return {std::move(job), std::move(wire), hash, std::move(packed)};
  }

  void finish(const Prepared& prepared) {
    const c10::NoGradGuard no_grad;
    c10::OptionalStreamGuard side_stream;
    at::Tensor mean;
    // After a mismatch, ranks may have different numbers of buckets left in this backward.
    if (prepared.job.index == 0 && can_recover_) error_ = nullptr;
    try {
      if (prepared.packed) {
        const c10::Device device = prepared.wire.device();
        side_stream.reset_stream(
            c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));
        prepared.packed->block(*side_stream.current_stream());
      }
      if (!error_) mean = average(prepared, compare(prepared));
    } catch (const std::exception& error) {
      const auto* ours = dynamic_cast<const Error*>(&error);
      can_recover_ = ours && ours->kind() == Error::Kind::mismatch;
      error_ = std::current_exception();
    }
    prepared.job.done(mean, error_);
  }

  bool has_failed() const { return error_ != nullptr; }

 private:
  Scaling scaling_of(const at::Tensor& wire) { return {wire.scalar_type(), transport_->size()}; }

  // Returns the number of ranks that the mean is over.
  int compare(const Prepared& prepared) {
    const int rank = transport_->rank(), size = transport_->size();
    std::vector<uint64_t> words(2 + (size + 63) / 64);
    words[0] = prepared.fingerprint;
    words[1] = ~prepared.fingerprint;
    words[2 + rank / 64] = uint64_t{prepared.job.is_uncounted} << rank % 64;
    transport_->channel().merge(words);
    if (words[0] & words[1]) {
      throw explain(
          poll(transport_->channel(), describe(prepared.job, prepared.wire.scalar_type())));
    }
    int counted = size;
    for (uint64_t word : std::span(words).subspan(2)) counted -= std::popcount(word);
    return std::max(counted, 1);
  }

  at::Tensor average(const Prepared& prepared, int counted) {
    const at::Tensor &buffer = prepared.job.buffer, &wire = prepared.wire;
    Streams::use(buffer);
    Streams::use(wire);
    if (buffer.is_sparse()) {
      const SparseTerm term{buffer, buffer.sizes(), buffer.scalar_type(), buffer.device()};
      int64_t bytes = 0;
      const at::Tensor mean = sum_sparse({&term, 1}, 1.0 / counted, *transport_, bytes).front();
      if (mean.defined()) return mean;
      throw Error(Error::Kind::mismatch,
                  c10::str("The ranks' gradients in bucket ", prepared.job.index,
                           " have different numbers of sparse dimensions. bucketred.attach(ddp) "
                           "can average those."));
    }
    transport_->sum(wire)->wait();
    const double scale = scaling_of(wire).after * transport_->size() / counted;
    if (scale != 1 || !wire.is_same(buffer)) move_flat(kernels::Mode::unpack, buffer, wire, scale);
    return buffer;
  }

  const std::unique_ptr<Transport> transport_;
  const std::optional<at::ScalarType> wire_;
  std::exception_ptr error_;
  bool can_recover_ = false;
};

struct StockHook::Queue {
  void serve(Averager& averager) {
    std::unique_lock lock(mutex);
    for (;;) {
      changed.wait(lock, [&] { return is_closed || !jobs.empty(); });
      if (jobs.empty()) return;
      std::optional<Averager::Prepared> next = std::move(jobs.front());
      lock.unlock();
      averager.finish(*next);
      next.reset();  // It may need the GIL.
      lock.lock();
      jobs.pop_front();
      changed.notify_all();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Averager::Prepared> jobs;  // The one under way stays in, empty.
  bool is_closed = false;
};

StockHook::StockHook(std::unique_ptr<Transport> transport, std::optional<at::ScalarType> wire)
    : averager_(std::make_shared<Averager>(std::move(transport), wire)),
      queue_(std::make_shared<Queue>()),
      worker_([averager = averager_, queue = queue_] { queue->serve(*averager); }) {}

StockHook::~StockHook() {
  std::unique_lock lock(queue_->mutex);
  queue_->is_closed = true;
  queue_->changed.notify_all();
  lock.unlock();
  // A callback on a bucket's future may have dropped the last reference.
  worker_.get_id() == std::this_thread::get_id() ? worker_.detach() : worker_.join();
}

void StockHook::submit(Job job) {
  const c10::Device device = job.buffer.device();
  Averager::Prepared prepared = averager_->prepare(std::move(job));
  const auto known = is_ordered_.find(device.type());
  std::unique_lock lock(queue_->mutex);
  if (known != is_ordered_.end() && !known->second) {
    queue_->jobs.push_back(std::move(prepared));
    return queue_->changed.notify_all();
  }
  // The first bucket on a type of device opens its communicator, so it goes this way too.
  queue_->changed.wait(lock, [&] { return queue_->jobs.empty(); });
  lock.unlock();
  averager_->finish(prepared);
  if (!averager_->has_failed()) is_ordered_[device.type()] = averager_->is_ordered(device);
}

}  // namespace bucketred
