#pragma once

#include "comm/communicator.h"
#include "comm/transport.h"

namespace bucketred {

// A process group that only the reducer uses.
struct DeviceGroup {
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  bool ordered;                      // See Transport::is_ordered.
  std::shared_ptr<Aborter> aborter;  // On NCCL.
};

struct C10dGroups {
  c10::intrusive_ptr<c10d::ProcessGroup> host;  // On Gloo. It carries the channel.

  // The one for a device. All ranks call it at the same point, and at most once a device. One that
  // is not ordered serves all devices of its type.
  std::function<DeviceGroup(c10::Device)> connect;

  std::shared_ptr<AbortSignal> abort_signal;
  bool are_for_transactions;  // See [Note: regrouping].
};

// A transport over torch's back ends.
std::unique_ptr<Transport> make_c10d_transport(C10dGroups communicators);

}  // namespace bucketred
