#include "comm/pairwise.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cstring>
#include <future>

#include "kernels/sum.h"

namespace bucketred::pairwise {
namespace {

using Tensors = std::vector<at::Tensor>;

bool is_long(const Run& run, const SlicedBucket& bucket) {
  constexpr int64_t kBytes = 256 << 10;  // Copying less takes less time than a message does.
  return run.numel * bucket.buffer.element_size() >= kBytes;
}

// The messages that carry the share of `rank`, whose sizes are the same on all ranks: each long
// run, and each stretch of short ones. They lie in `share`, but for long runs that are `in_whole`.
Tensors messages_of(const SlicedBucket& bucket, int rank, const at::Tensor& share,
                    c10::function_ref<bool(const Run&)> in_whole) {
  Tensors messages;
  int64_t begin = 0, end = 0;
  const auto end_stretch = [&] {
    if (end > begin) messages.push_back(share.slice(0, std::exchange(begin, end), end));
  };
  for (const Run& run : bucket.layout.runs) {
    if (run.rank != rank) continue;
    if (is_long(run, bucket)) {
      end_stretch();
      const at::Tensor& whole = bucket.wholes[run.member];
      messages.push_back(in_whole(run)
                             ? whole.variable_data().view(-1).narrow(0, run.start, run.numel)
                             : share.narrow(0, run.offset, run.numel));
    } else {
      if (begin == end) begin = run.offset;
      end = run.offset + run.numel;
    }
  }
  end_stretch();
  return messages;
}

// One all-reduce. It goes a chunk of each share at a time, so that what arrives is still in the
// cache when it is added, and the next chunk travels meanwhile. A chunk of zeros does not travel.
class ChunkedSum {
 public:
  ChunkedSum(Communicator& communicator, at::Tensor& receive_buffer, const at::Tensor& flat,
             const SumOptions& options)
      : communicator_(communicator),
        rank_(communicator.rank()),
        size_(communicator.size()),
        flat_(flat),
        options_(options),
        output_(flat.view(at::kByte)),
        input_(options.input.defined() ? options.input.view(at::kByte) : output_),
        share_bytes_((output_.numel() + size_ * kUnit - 1) / (size_ * kUnit) * kUnit),
        chunk_bytes_(std::min(share_bytes_, kChunk)),
        chunks_((share_bytes_ + chunk_bytes_ - 1) / chunk_bytes_),
        receive_buffer_(receive_buffer),
        zero_chunks_(at::zeros({size_, size_ * chunks_}, at::kBool)) {
    const int64_t bytes = 2 * chunk_bytes_ * size_;
    if (!receive_buffer.defined() || receive_buffer.numel() < bytes) {
      receive_buffer = at::empty({bytes}, at::kByte);
    }
  }

  void run() {
    exchange_zeros();
    Work addends = exchange_addends(0), sums;
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      std::exchange(addends, chunk + 1 < chunks_ ? exchange_addends(chunk + 1) : Work()).wait();
      add_up(chunk);
      sums.append(all_to_all(
          communicator_, [&](int) { return Tensors{sum_of(rank_, chunk)}; },
          [&](int other) { return Tensors{sum_of(other, chunk)}; }, kSumsTag));
    }
    sums.wait();
  }

 private:
  static constexpr int kZerosTag = 1, kAddendsTag = 2, kSumsTag = 3;
  static constexpr int64_t kUnit = 4096;  // Fewer bytes are not worth a message.
  static constexpr int64_t kChunk = 1 << 20;

  // A small sum would lose more by the hop than it could save, so it writes its zeros.
  void exchange_zeros() {
    const bool skips = share_bytes_ >= kChunk;
    const int64_t width = flat_.element_size();
    for (const auto [offset, numel] : options_.zeros) {
      for (int64_t at = offset * width, end = at + numel * width, next; at < end; at = next) {
        const int64_t owner = at / share_bytes_, chunk = at % share_bytes_ / chunk_bytes_;
        next = std::min(end, start_of(owner, chunk + 1));
        if (skips && at == start_of(owner, chunk) && next == start_of(owner, chunk + 1)) {
          is_zero(rank_, owner, chunk) = true;
        } else {
          std::memset(input_.data_ptr<uint8_t>() + at, 0, next - at);
        }
      }
    }
    if (!skips) return;
    const auto row = [&](int rank) { return Tensors{zero_chunks_[rank]}; };
    all_to_all(communicator_, [&](int) { return row(rank_); }, row, kZerosTag).wait();
  }

  Work exchange_addends(int64_t chunk) {
    const auto to = [&](int other) {
      return is_zero(rank_, other, chunk) ? Tensors() : Tensors{part(input_, other, chunk)};
    };
    const auto from = [&](int other) { return Tensors{addend_of(other, chunk)}; };
    return all_to_all(communicator_, to, from, kAddendsTag);
  }

  void add_up(int64_t chunk) {
    const at::Tensor sum = sum_of(rank_, chunk);
    if (!sum.defined() || sum.numel() == 0) return;
    std::vector<kernels::Addend> addends;
    for (int other = 0; other < size_; ++other) {
      const at::Tensor addend = addend_of(other, chunk);
      if (addend.defined()) addends.push_back({addend.const_data_ptr(), options_.scale});
    }
    void* const target = sum.data_ptr();
    kernels::sum(kernels::type_of(flat_).value(), addends, {&target, 1}, sum.numel());
  }

  // What `other` gives to a chunk of this rank's share. Undefined if that is zeros.
  at::Tensor addend_of(int other, int64_t chunk) {
    if (is_zero(other, rank_, chunk)) return {};
    const at::Tensor own = part(input_, rank_, chunk);
    if (other == rank_) return own;
    return receive_buffer_.narrow(0, (2 * other + chunk % 2) * chunk_bytes_, own.numel());
  }

  // Undefined if all ranks give zeros.
  at::Tensor sum_of(int owner, int64_t chunk) {
    for (int other = 0; other < size_; ++other) {
      if (!is_zero(other, owner, chunk)) return part(output_, owner, chunk);
    }
    return {};
  }

  bool& is_zero(int64_t giver, int64_t owner, int64_t chunk) {
    return zero_chunks_.data_ptr<bool>()[(giver * size_ + owner) * chunks_ + chunk];
  }

  int64_t start_of(int64_t owner, int64_t chunk) const {
    const int64_t within = std::min(share_bytes_, chunk * chunk_bytes_);
    return std::min(output_.numel(), owner * share_bytes_ + within);
  }

  at::Tensor part(const at::Tensor& bytes, int owner, int64_t chunk) const {
    return bytes.slice(0, start_of(owner, chunk), start_of(owner, chunk + 1));
  }

  Communicator& communicator_;
  const int rank_, size_;
  const at::Tensor& flat_;
  const SumOptions& options_;
  const at::Tensor output_, input_;
  const int64_t share_bytes_, chunk_bytes_, chunks_;
  const at::Tensor& receive_buffer_;
  const at::Tensor zero_chunks_;
};

}  // namespace

Work all_to_all(Communicator& communicator, Messages to, Messages from, int tag) {
  const int rank = communicator.rank(), size = communicator.size();
  const auto travels = [](const at::Tensor& each) { return each.defined() && each.numel() > 0; };
  Work work;
  for (int distance = 1; distance < size; ++distance) {
    const int source = (rank + size - distance) % size, target = (rank + distance) % size;
    for (const at::Tensor& each : from(source)) {
      if (travels(each)) work.append(communicator.receive(each, source, tag));
    }
    for (const at::Tensor& each : to(target)) {
      if (travels(each)) work.append(communicator.send(each, target, tag));
    }
  }
  return work;
}

Work reduce_scatter(Communicator& communicator, Transport& transport, ReduceScatterBucket& bucket) {
  const int self = communicator.rank();
  bucket.pack(transport,
              [self, &bucket](const Run& run) { return run.rank == self || is_long(run, bucket); });
  bucket.addends.assign(communicator.size(), bucket.share(self));
  for (int other = 0; other < communicator.size(); ++other) {
    if (other == self) continue;
    bucket.addends[other] = transport.allocate(bucket.layout.share, bucket.wire, at::kCPU);
  }
  const auto to = [&](int other) {
    return messages_of(bucket, other, bucket.share(other),
                       [&](const Run& run) { return bucket.is_skipped(run); });
  };
  const auto from = [&](int other) {
    return messages_of(bucket, self, bucket.addends[other], [](const Run&) { return false; });
  };
  return all_to_all(communicator, to, from);
}

Work all_gather(Communicator& communicator, SlicedBucket bucket) {
  const int self = communicator.rank();
  const auto is_packed = [&](const Run& run) { return run.rank == self && !is_long(run, bucket); };
  bucket.packer(bucket.buffer, is_packed).pack();
  const auto from = [&](int rank) {
    return messages_of(bucket, rank, bucket.share(rank), [](const Run&) { return true; });
  };
  const Tensors mine = from(self);
  Work work = all_to_all(communicator, [&](int) { return mine; }, from);
  return std::move(work).then([self, bucket = std::move(bucket)] {
    const auto is_staged = [&](const Run& run) {
      return run.rank != self && !is_long(run, bucket);
    };
    bucket.packer(bucket.buffer, is_staged).unpack();
  });
}

Work AllReduce::launch(const at::Tensor& flat, const SumOptions& options) {
  // A promise, since a packaged task would keep the tensors for as long as its future.
  const auto promise = std::make_shared<std::promise<void>>();
  Work work([done = promise->get_future().share()] { done.get(); });
  worker_.post([this, promise, flat, options] {
    try {
      if (flat.numel() > 0) ChunkedSum(*communicator_, receive_buffer_, flat, options).run();
      promise->set_value();
    } catch (...) {
      promise->set_exception(std::current_exception());
    }
  });
  return work;
}

}  // namespace bucketred::pairwise
