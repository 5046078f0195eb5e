#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "comm/bucket_view.h"

namespace bucketred {

// Orders a round's device work. Gradients arrive on the streams of their forwards, and the reducer
// works on whichever stream is current when it is called. Nothing here blocks the host, and all of
// it is free for CPU tensors. One thread at a time may use an instance.
class Streams {
 public:
  // Remembers that the device's current stream has work that the round depends on.
  void note(c10::Device device) {
    if (device.is_cpu()) return;
    const c10::Stream stream = current_stream(device);
    if (std::ranges::find(noted_, stream) == noted_.end()) noted_.push_back(stream);
  }

  // Makes the device's current stream wait for all that was noted, and notes that stream too.
  void join(c10::Device device) {
    if (device.is_cpu()) return;
    for (const auto* streams : {&noted_, &earlier_}) {
      for (const c10::Stream& other : *streams) {
        if (other.device() == device) wait_for(other, device);
      }
    }
    std::erase_if(earlier_, [&](const c10::Stream& other) { return other.device() == device; });
    note(device);
  }

  void clear() { noted_.clear(); }

  // Like `clear`, but the next `join` on each device still waits for its streams. The user may read
  // a gradient on the stream that made it, and free it, with no event: the allocator allows that.
  void end_round() { earlier_ = std::exchange(noted_, {}); }

  // Makes the current stream of `device` wait for `other`.
  static void wait_for(c10::Stream other, c10::Device device) {
    const c10::Stream current = current_stream(device);
    if (other == current) return;
    c10::Event event(other.device_type());
    event.record(other);
    event.block(current);
  }

  // Keeps the allocator from reusing a tensor's memory before the current stream is done with it.
  static void use(const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.is_cpu()) return;
    if (tensor.is_sparse()) {
      use(tensor._indices());
      use(tensor._values());
    } else if (tensor.has_storage()) {
      // A bucket view may be the last reference to memory that its bucket has left.
      c10::impl::VirtualGuardImpl(tensor.device().type())
          .recordDataPtrOnStream(BucketView::allocation_of(tensor.storage()).data_ptr(),
                                 current_stream(tensor.device()));
    }
  }

 private:
  static c10::Stream current_stream(c10::Device device) {
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  }

  std::vector<c10::Stream> noted_, earlier_;
};

}  // namespace bucketred
