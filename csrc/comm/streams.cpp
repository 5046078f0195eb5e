#include "comm/streams.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "comm/bucket_view.h"

namespace bucketred {
namespace {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

void Streams::note_stream(c10::Device device) {
  const c10::Stream stream = current_stream(device);
  if (std::ranges::find(noted_, stream) == noted_.end()) noted_.push_back(stream);
}

void Streams::join(c10::Device device) {
  if (device.is_cpu()) return;
  for (const auto* streams : {&noted_, &earlier_}) {
    for (const c10::Stream& other : *streams) {
      if (other.device() == device) wait_for(other, device);
    }
  }
  std::erase_if(earlier_, [&](const c10::Stream& other) { return other.device() == device; });
  note_stream(device);
}

void Streams::wait_for(c10::Stream other, c10::Device device) {
  const c10::Stream current = current_stream(device);
  if (other == current) return;
  c10::Event event(other.device_type());
  event.record(other);
  event.block(current);
}

void Streams::use(const at::Tensor& tensor) {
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

}  // namespace bucketred
