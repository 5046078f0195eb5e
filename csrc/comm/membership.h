#pragma once

#include "comm/transport.h"
#include "monitor/abort_signal.h"

namespace bucketred {

// A rank's place among those that go on. Python keeps it: see [Note: regrouping].
class Membership {
 public:
  struct Generation {
    std::unique_ptr<Transport> transport;
    std::shared_ptr<AbortSignal> abort_signal;
    std::vector<int> labels;
  };

  struct Verdict {
    bool stands;           // The transaction under way does.
    std::string shortage;  // If too few ranks are left, what to tell the user.
  };

  virtual ~Membership() = default;

  // These two throw a PeerLost when the generation is over. The first is collective over the
  // newest.
  virtual Generation connect() = 0;
  virtual void hold() = 0;

  virtual void commit() = 0;

  // Ends the generation, and waits for the next. Throws a PeerLost if this rank is not in it.
  virtual Verdict recover(const std::string& reason, double seconds_waited) = 0;
};

}  // namespace bucketred
