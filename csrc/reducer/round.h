#pragma once

#include "reducer/group_state.h"

namespace bucketred {

// Why a rank voids a round.
struct Failure {
  enum class Cause : char {
    backward = 'b',
    user = 'u',
    mismatch = 'm',
    waiting = 'w',  // This rank has had its error, and another is a step behind it.
    earlier = 'e',  // The round runs again after a loss, and was void the first time.
  };

  Cause cause;
  std::string detail;
};

// How far a rank has come in a step. It serves the rounds of the ranks that are behind it, so each
// may take its own number of micro-batches.
enum class Progress {
  accumulating,  // Its backward would be local, but for an engine that reduces always.
  final,
  stepping,       // It is at a sharded optimizer.
  checkpointing,  // It saves or loads an unsharded wrapper, and would miss the step if it served.
  between_steps,  // It is between two steps of `steps()`, and cannot serve either.
};

// The steps that all ranks take together once backward is over. It runs under the group's lock, on
// the thread that ends backward or that has called the group.
class Round {
 public:
  struct Outcome {
    Voided voided = Voided::no;
    Progress least = Progress::final;  // Of any rank.
    bool saw_foreign_ordered = false;
    bool join_requested = false;
    std::exception_ptr error = {};  // For the user, unless this rank's own backward has raised.
    std::vector<WrapperId> touched = {};
  };

  Round(GroupState& group, std::optional<Failure> failure, Progress progress, bool join_requested)
      : group_(group),
        progress_(progress),
        join_requested_(join_requested),
        failure_(std::move(failure)) {}

  // Call it once, before the first `run`.
  void prepare();

  // Throws only if this rank can no longer keep in step. After a regroup it may be called again.
  Outcome run();

 private:
  Ledger exchange_ledger();
  Ledger write_ledger();
  void report_to(Ledger& ledger, bool launch);
  void check_in_one_call(Ledger& ledger, Progress least);
  bool enlist_absent(Ledger& ledger);
  std::vector<WrapperId> resolve_order(Ledger& ledger);
  void complete(Ledger& ledger, double seconds_waited, Outcome& outcome);
  void remove_closed(Ledger& ledger);

  Reducer& reducer(WrapperId id) const { return *group_.reducers.at(id); }
  Section section_of(Ledger& ledger, WrapperId id) const;
  void unless_failed(c10::function_ref<void()> action);
  void fail(Failure failure);
  void fail_with(const std::exception& error);
  void clear_gradients();
  Error explain_failure();

  GroupState& group_;
  const Progress progress_;
  const bool join_requested_;
  std::optional<Failure> failure_;
  std::exception_ptr own_error_;
  bool has_cleared_ = false;
  bool saw_foreign_ordered_ = false;
};

}  // namespace bucketred
