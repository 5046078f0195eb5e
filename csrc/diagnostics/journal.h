#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/ledger.h"
#include "core/roster.h"
#include "diagnostics/rank_breakdown.h"

namespace bucketred {

// Parameters that have one habit on the same ranks.
struct Finding {
  enum class Habit {
    repeated,   // It has arrived several times in one backward.
    late,       // It has arrived after it was sent.
    never,      // These ranks have never given it a gradient, and others have.
    sometimes,  // They have in some rounds, and not in others.
    unused,     // No rank has, ever or for many rounds.
  };

  struct Parameter {
    std::string name;
    // In which some rank had it repeated, late, or at all. For `unused`, those since any had.
    int64_t rounds;
    int64_t out_of;  // The rounds in which it was trainable, or had a gradient.
    int most_arrivals;
  };

  Habit habit;
  std::optional<std::vector<int>> ranks;  // Nothing where the last breakdown does not say.
  std::vector<Parameter> parameters;
};

// How the gradients of one wrapper have arrived on all ranks, kept so that one rank can tell alone.
// It is used under the group's lock.
//
// [Note: news]
// The ledger says in every round what happened to a parameter on *some* rank. Who that was takes a
// RankBreakdown, which a rank asks for when it has *news*: a parameter has done there what it never
// did before. So a steady model has one breakdown in all. A model whose news never ends has a few
// at once, and then one every `kRoundsPerBreakdown`.
class Journal {
 public:
  // After so many final rounds without a gradient, a parameter counts as unused. One that has come
  // back from a long gap, as a rare expert does, is given a multiple of that gap.
  static constexpr int64_t kPatience = 32;
  static constexpr int kRoundsPerBreakdown = 32, kBreakdownsAtOnce = 8;

  // What one round has done to a parameter on this rank.
  struct Observation {
    bool given = false;
    bool lacked = false;  // It is trainable, and got no gradient.
    bool late = false;
    uint32_t arrivals = 0;
  };

  // Parameters keep their history for as long as they keep their names.
  void adopt(std::span<const RosterEntry> parameters);

  // The ranks have changed, and may not have seen the same rounds. Forgets all that they have to
  // agree on, and takes no note of rounds until the next `adopt`.
  void start_over();
  bool is_adopted() const { return is_adopted_; }

  // Before the ledger is exchanged, with one observation for each parameter. Twice does no harm.
  void report(std::vector<Observation> observations, Section section);

  // Learns from the merged ledger of a round that has not failed. Collective.
  void review(const Section& section, bool is_final, int64_t round, ControlChannel& channel);

  // After `review`: a warning about parameters that have long had no gradient.
  std::optional<std::string> take_warning();

  // In place of `take_warning`, for `strict`. Collective, and throws the same Error on all ranks.
  void enforce(const Section& section, ControlChannel& channel);

  std::vector<Finding> findings() const;

  // The last round up to which the findings' ranks are complete.
  int64_t ranks_as_of() const { return ranks_as_of_; }

 private:
  static constexpr int kMostCredit = kBreakdownsAtOnce * kRoundsPerBreakdown;

  struct Record {
    // From merged ledgers, in rounds.
    int64_t seen = 0, given = 0, lacked = 0, repeated = 0, late = 0;
    int64_t idle = 0;    // Since the last gradient.
    int64_t streak = 0;  // The final ones among those, since the ranks last started over.
    int64_t patience = kPatience;

    Observation ever;               // On this rank.
    std::optional<Index> position;  // In the breakdown.
    bool is_warned_of = false;
  };

  void count(Record& record, const Section& section, Index index, bool is_final);
  std::string describe_overdue() const;
  std::string describe_repeats(const Section& section, ControlChannel& channel) const;

  std::vector<std::string> names_;
  std::vector<Record> records_;
  bool is_adopted_ = false;

  std::vector<Observation> observations_;  // Of the round.
  std::vector<Index> overdue_;             // Likewise: their streak has reached their patience.

  RankBreakdown breakdown_;
  bool has_news_ = true;
  int credit_ = kMostCredit;  // A round earns one, and a breakdown spends many.
  int64_t ranks_as_of_ = 0;

  // The pause between two warnings doubles, so experts that fall idle one by one share a few.
  int64_t pause_ = kPatience, pause_left_ = 0;
};

}  // namespace bucketred
