#pragma once

#include <functional>

#include "liveness/tripwire.h"
#include "transport/mail.h"
#include "transport/transport.h"

namespace c10d {
class ProcessGroup;
}

namespace bucketred {

class Aborter;

// A process group that only the reducer uses.
struct Communicator {
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  bool ordered;                      // See Transport::is_ordered.
  std::shared_ptr<Aborter> aborter;  // On NCCL.
};

struct Communicators {
  c10::intrusive_ptr<c10d::ProcessGroup> host;  // On Gloo. It carries the channel.

  // The one for a device. All ranks call it at the same point, and at most once a device. One that
  // is not ordered serves all devices of its type.
  std::function<Communicator(c10::Device)> connect;

  std::shared_ptr<Tripwire> tripwire;
  bool are_for_transactions;  // See [Note: regrouping].
};

// A transport over torch's back ends.
std::unique_ptr<Transport> make_c10d_transport(Communicators communicators);

// It holds the group's back end, and nothing of Python's.
std::shared_ptr<Mail> make_gloo_mail(c10::intrusive_ptr<c10d::ProcessGroup> group,
                                     std::shared_ptr<Tripwire> tripwire);

}  // namespace bucketred
