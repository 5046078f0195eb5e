#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/archive.h"
#include "core/plan.h"

namespace bucketred {

// One rank's guess at when each bucket has had its last arrival. A wrong guess costs bandwidth or
// overlap, never correctness, so ranks need not agree on it. It is used under the group's lock.
//
// [Note: direct and nested arrivals]
// A *direct* arrival comes from the outermost backward, whose list of nodes tells exactly whether
// it is still to come. A *nested* one comes from an inner backward, as under reentrant
// checkpointing, and nothing announces it. It is awaited by its count in earlier rounds. Where that
// count varies, or is not reached, the bucket waits until arrivals have passed its *horizon*: the
// furthest bucket that had ever been reached when one of its own members arrived.
class Forecast {
 public:
  enum class Expectation {
    direct,    // The outermost backward will run the parameter's accumulator.
    unlisted,  // It will not, but an inner one might.
    none,      // The parameter is frozen or gone.
  };

  explicit Forecast(const Plan& plan);

  // Switches to another plan of the same parameters, between rounds, and keeps what was learned.
  void adopt(const Plan& plan);

  void begin_round();

  // Starts guessing, once the outermost backward is known. No bucket is ready before that, nor in
  // a rank's first round.
  void start_guessing(const std::function<Expectation(Index)>& expectation_of);

  // Returns whether the parameter has arrived before in this round.
  bool arrive(Index index, bool nested);

  // Whether a parameter in an early bucket is thought to have had its last arrival.
  bool is_final(Index index) const {
    const Parameter& p = parameters_[index];
    return guessing_ && p.bucket != Plan::kOutside && !p.awaits_direct && !p.awaits_nested;
  }

  // Buckets that have become ready, each listed once a round. The caller removes those it packs.
  std::vector<int32_t>& ready() { return ready_; }

  // This round's parameters in order of their last arrival.
  std::vector<Index> last_arrivals() const;

  // Whether this round's gradients spent much of backward waiting for others ahead of them.
  bool disordered() const;

  // Learns from a round that completed.
  void learn();

  // Saves or loads what it has learned, under the same plan. Only between rounds.
  void serialize(Archive& archive);

 private:
  struct Parameter {
    int32_t bucket = Plan::kOutside;  // Also for one whose bucket waits for the end.
    int64_t numel = 0;
    bool known = false;     // It has arrived in an earlier round.
    uint32_t expected = 0;  // Its nested arrivals in the last such round.
    uint32_t distrust = 0;  // The rounds for which that count must hold to be trusted again.
    uint32_t nested = 0;
    bool arrived_directly = false;
    bool awaits_direct = false;
    bool awaits_nested = false;
  };

  enum class Stage { waiting, ready, at_end };

  struct Bucket {
    Stage stage = Stage::waiting;
    int32_t horizon = 0;
    uint32_t awaits_direct = 0;
    uint32_t awaits_nested = 0;
  };

  void widen_horizons();
  void check(int32_t number);
  void check_up_to(int32_t end);

  std::vector<Parameter> parameters_;
  std::vector<Bucket> buckets_;
  bool has_history_ = false;
  bool has_nested_ = false;

  std::vector<Index> log_;
  std::vector<int32_t> ready_;
  bool guessing_ = false;
  int32_t frontier_ = 0;
  int32_t first_waiting_ = 0;
};

}  // namespace bucketred
