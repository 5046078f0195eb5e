#pragma once

#include <map>

#include "core/error.h"
#include "core/notices.h"
#include "core/schedule.h"
#include "reducer/wrapper.h"
#include "shard/courier.h"

namespace bucketred {

using Wrappers = std::map<WrapperId, Wrapper>;

// Why a rank voids a round.
struct Failure {
  enum class Cause : char {
    backward = 'b',
    user = 'u',
    mismatch = 'm',
    waiting = 'w',  // This rank has had its error, and another is a step behind it.
    earlier = 'e',  // The round runs again after a loss, and was void the first time.
  };

  static Failure of(const std::exception& error);

  Cause cause;
  std::string detail;
};

enum class Voided {
  no,
  here,       // By this rank's own failure.
  announced,  // The user gets an Error that says so.
};

// How far a rank has come in a step. It serves the rounds of the ranks that are behind it, so each
// may take its own number of micro-batches.
enum class Progress {
  accumulating,  // Its backward would be local, but for a policy that reduces always.
  final,
  stepping,  // It is at a sharded optimizer.
  apart,     // It is at an unsharded wrapper's checkpoint, and would miss the step if it served.
  between,   // Likewise, between two steps of `steps()`.
};

// The collectives that the user has launched on ordered communicators.
struct Foreign {
  uint64_t in_backward = 0;

  // Ranks can compare this one: they enter a backward at different points, and end a round at one.
  uint64_t since_last_round = 0;

  bool in_earlier_backward = false;  // A replacement has yet to learn that.
};

// The end of one round of a group: the steps that all ranks take together once backward is over.
class RoundEnd {
 public:
  struct Outcome {
    Voided voided = Voided::no;
    bool crowded = false;
    bool join_requested = false;
    Progress least = Progress::final;  // Of any rank.
    std::exception_ptr error;  // For the user. A rank whose own backward raised has its error.
    std::vector<WrapperId> touched;
  };

  RoundEnd(Wrappers& wrappers, Schedule& schedule, Notices& notices, Courier& courier,
           ControlChannel& channel)
      : wrappers_(wrappers),
        schedule_(schedule),
        notices_(notices),
        courier_(courier),
        channel_(channel) {}

  // It throws only if this rank can no longer keep in step with the others.
  Outcome run(std::optional<Failure> failure, Progress progress, Foreign foreign,
              bool join_requested);

  // If it is to run again: why this rank has no gradients any more, and its own error if any.
  std::optional<Failure> failure() const;
  std::exception_ptr own_error() const { return own_error_; }

 private:
  Ledger exchange_ledger(Progress progress, bool join_requested);
  Ledger write_ledger(Progress progress, bool join_requested);
  void check_in_one_call(Ledger& ledger, Progress progress);
  void report_to(Ledger& ledger, bool launch);
  template <typename Action>
  void unless_failed(const Action& action);
  void fail(std::exception_ptr error);
  void fail(Failure failure, std::exception_ptr error);
  bool enlist_absent(Ledger& ledger);
  std::vector<WrapperId> launch_order(Ledger& ledger);
  Section section_of(Ledger& ledger, WrapperId id) const;
  Error explain_failure();
  void clear_gradients();

  Wrappers& wrappers_;
  Schedule& schedule_;
  Notices& notices_;
  Courier& courier_;
  ControlChannel& channel_;
  std::optional<Failure> failure_;
  std::exception_ptr own_error_;
  bool has_cleared_ = false;
  Foreign foreign_;
  Outcome outcome_;
};

Ledger blank_ledger(const Wrappers& wrappers);

// Whether launches ahead of the ledger must be announced. See [Note: notices].
bool needs_notices(const Wrappers& wrappers);

// Launches what may leave before the ledger. See Schedule. `launch` does it for one wrapper, given
// with its place there, and returns whether it has launched all of its buckets.
template <typename Launch>
void launch_as_predicted(Wrappers& wrappers, const Schedule& schedule, const Launch& launch) {
  size_t place = 0;
  for (WrapperId id : schedule.predicted()) {
    Wrapper& wrapper = wrappers.at(id);
    if (!wrapper.in_round || !wrapper.reducer->may_launch_before_ledger()) return;
    if (!launch(*wrapper.reducer, place++)) return;
  }
}

}  // namespace bucketred
