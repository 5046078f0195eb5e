#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <vector>

namespace bucketred {

// Orders a round's device work. Gradients arrive on the streams of their forwards, and the reducer
// works on whichever stream is current when it is called. Nothing here blocks the host, and all of
// it is free for CPU tensors. One thread at a time may use an instance.
class Streams {
 public:
  // Remembers that the device's current stream has work that the round depends on.
  void note(c10::Device device) {
    if (!device.is_cpu()) note_stream(device);
  }

  // Makes the device's current stream wait for all that was noted, and notes that stream too.
  void join(c10::Device device);

  void clear() { noted_.clear(); }

  // Like `clear`, but the next `join` on each device still waits for its streams. The user may read
  // a gradient on the stream that made it, and free it, with no event: the allocator allows that.
  void end_round() { earlier_ = std::exchange(noted_, {}); }

  // Makes the current stream of `device` wait for `other`.
  static void wait_for(c10::Stream other, c10::Device device);

  // Keeps the allocator from reusing a tensor's memory before the current stream is done with it.
  static void use(const at::Tensor& tensor);

 private:
  void note_stream(c10::Device device);

  std::vector<c10::Stream> noted_, earlier_;
};

}  // namespace bucketred
