#include "shard/messages.h"

namespace bucketred {

bool is_long(const Run& run, const at::Tensor& bucket) {
  constexpr int64_t kBytes = 256 << 10;  // Copying less takes less time than a message does.
  return run.numel * bucket.element_size() >= kBytes;
}

at::Tensor view_of(const Run& run, const at::Tensor& tensor) {
  return tensor.variable_data().view(-1).narrow(0, run.start, run.numel);
}

// The short runs are not always neighbours in the share, so each stretch of them is one message.
std::vector<at::Tensor> messages_of(const Shares& shares, int rank, const at::Tensor& share,
                                    const std::function<const at::Tensor*(const Run&)>& elsewhere) {
  std::vector<at::Tensor> messages;
  int64_t begin = 0, end = 0;
  const auto end_stretch = [&] {
    if (end > begin) messages.push_back(share.slice(0, std::exchange(begin, end), end));
  };
  for (const Run& run : shares.runs) {
    if (run.rank != rank) continue;
    if (is_long(run, share)) {
      end_stretch();
      const at::Tensor* whole = elsewhere ? elsewhere(run) : nullptr;
      messages.push_back(whole ? view_of(run, *whole) : share.narrow(0, run.offset, run.numel));
    } else {
      if (begin == end) begin = run.offset;
      end = run.offset + run.numel;
    }
  }
  end_stretch();
  return messages;
}

}  // namespace bucketred
