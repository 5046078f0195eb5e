#pragma once

#include "monitor/abort_signal.h"
#include "shard/unit.h"

namespace bucketred {

// [Note: reading alone]
// On an ordered transport a gather takes all ranks. But one may read weights alone, as to save
// them, while the others are in a barrier, have destroyed their process group, or are exiting. So
// each process has a thread that sends its shares over TCP to whoever asks. It needs no GIL, no
// communicator, no allocation on the device and no wait for any stream but its own.
//
// That is the slow way, and a negotiation cannot be taken back once it is posted. So outside a
// step, a reader first finds out whether the next one will take place:
// 1. It offers to take part, at the first rank's server. That answers yes once all ranks have
//    offered, and no once the most patient of them has waited enough. A no withdraws the offer.
// 2. Meanwhile it asks the next rank whether that has posted the negotiation, as one does in
//    forward or in a collective call of ours. All must come to it then, so the reader does too.
// After a no it reads from the servers, and makes its offers without patience until it has been in
// a negotiation again. So it waits once, and the ranks find together again if the others were late.
//
// No share is read so while it is written: the reader holds its group's lock, which keeps its rank
// from the first barrier of [Note: writing shares], and beyond that barrier it negotiates.

// What a server is asked, in a packet.
struct ShareRequest {
  enum class Kind : uint64_t {
    share,  // Of the unit `number`. The reply is its bytes.
    offer,  // For the negotiation `number`. The reply is a Verdict.
    turn,   // The reply is the number of the negotiation that this rank is in, or kClosed.

    // The server only hangs up: once its rank reads no more, or once it knows that none does.
    await_close,
    await_release,
  };

  struct Verdict {
    uint64_t number, is_yes;
  };

  static constexpr uint64_t kClosed = UINT64_MAX;

  Kind kind;
  uint64_t token;
  uint64_t number = 0;
  uint64_t patience_ms = 0;
};

// A server's socket, and the secret that names one model's shares there.
using ShareAddress = std::pair<std::string, uint64_t>;

// One model's shares, on this process's server. They stay there after this has gone, until no rank
// has the model any more. Any thread may use it.
class ServedShares {
 public:
  struct Entry;

  // There must be a unit. The first call makes the thread, its port, its buffer and its stream.
  explicit ServedShares(Units units);
  ServedShares(const ServedShares&) = delete;
  ~ServedShares();

  const ShareAddress& address() const { return address_; }

  // Once, before any rank reads. It takes the addresses of all ranks.
  void introduce(std::vector<ShareAddress> addresses, std::weak_ptr<AbortSignal> abort_signal);

  // Later copies wait for what the current streams have queued by now.
  void note_written();

  // The negotiation that this rank has posted last, or 0 if it has given up on that.
  void set_turn(uint64_t number);

  // All ranks are known to have dropped the model.
  void release();

 private:
  const std::shared_ptr<Entry> entry_;
  ShareAddress address_;
};

// For Python's last moments. A process that ends with status 0 then leaves its groups, so that no
// rank waits for it there, and serves until the others have ended or dropped their models.
void serve_shares_at_exit();

}  // namespace bucketred
