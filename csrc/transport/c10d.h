#pragma once

#include <functional>

#include "transport/mail.h"
#include "transport/transport.h"

namespace c10d {
class ProcessGroup;
}

namespace bucketred {

// A process group that only the reducer uses.
struct Communicator {
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  bool ordered;  // See Transport::is_ordered.
};

// A transport over torch's back ends. `host` carries the channel. `connect` gives the communicator
// for a type of device; all ranks call it at the same point, and at most once a type.
std::unique_ptr<Transport> make_c10d_transport(c10::intrusive_ptr<c10d::ProcessGroup> host,
                                               std::function<Communicator(c10::Device)> connect);

// It holds the group's back end, and nothing of Python's.
std::shared_ptr<Mail> make_gloo_mail(const c10::intrusive_ptr<c10d::ProcessGroup>& group);

}  // namespace bucketred
