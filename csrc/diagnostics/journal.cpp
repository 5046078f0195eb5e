#include "diagnostics/journal.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <unordered_map>

#include "core/error.h"
#include "core/names.h"

namespace bucketred {
namespace {

constexpr int64_t kGapsOfPatience = 4;
constexpr size_t kRepeatsShown = 3;

constexpr char kStrictEnding[] =
    " This step's gradients are cleared on every rank, and the wrapper can go on.";

// The first four habits are a breakdown's traits.
constexpr size_t trait_of(Finding::Habit habit) { return static_cast<size_t>(habit); }

// Returns whether that has changed `ever`.
bool add_observation(Journal::Observation& ever, const Journal::Observation& now) {
  const uint32_t arrivals = std::min<uint32_t>(now.arrivals, RankBreakdown::kMostArrivals);
  const bool is_news = now.given > ever.given || now.lacked > ever.lacked || now.late > ever.late ||
                       arrivals > ever.arrivals;
  if (is_news) {
    ever = {ever.given || now.given, ever.lacked || now.lacked, ever.late || now.late,
            std::max(ever.arrivals, arrivals)};
  }
  return is_news;
}

RankBreakdown::Row row_of(const Journal::Observation& seen) {
  return {{seen.arrivals > 1, seen.late, seen.lacked && !seen.given, seen.lacked && seen.given},
          static_cast<int>(std::min<uint32_t>(seen.arrivals, RankBreakdown::kMostArrivals))};
}

}  // namespace

void Journal::adopt(std::span<const RosterEntry> parameters) {
  std::unordered_map<std::string_view, const Record*> known;
  for (Index index = 0; index < names_.size(); ++index) known[names_[index]] = &records_[index];
  std::vector<std::string> names;
  std::vector<Record> records;
  for (const RosterEntry& parameter : parameters) {
    const auto found = known.find(parameter.name);
    names.push_back(parameter.name);
    records.push_back(found == known.end() ? Record() : *found->second);
  }
  names_ = std::move(names);
  records_ = std::move(records);
  overdue_.clear();
  is_adopted_ = true;
}

void Journal::start_over() {
  for (Record& record : records_) {
    record.streak = 0;
    record.patience = kPatience;
  }
  overdue_.clear();
  is_adopted_ = false;
  has_news_ = true;
  credit_ = kMostCredit;
}

void Journal::report(std::vector<Observation> observations, Section section) {
  if (!is_adopted_) return;
  observations_ = std::move(observations);
  bool has_news = has_news_;
  for (Index index = 0; index < records_.size(); ++index) {
    const Observation& seen = observations_[index];
    if (seen.given) section.set(Section::Mark::given, index);
    if (seen.lacked) section.set(Section::Mark::lacked, index);
    if (seen.late) section.set(Section::Mark::late, index);
    if (seen.arrivals > 1) section.set(Section::Mark::repeated, index);
    Observation ever = records_[index].ever;  // The round may yet fail.
    has_news |= add_observation(ever, seen);
  }
  section.set(Section::Flag::news, has_news);
  section.set(Section::Flag::breakdown, has_news && credit_ >= kRoundsPerBreakdown);
}

void Journal::review(const Section& section, bool is_final, int64_t round,
                     ControlChannel& channel) {
  if (!is_adopted_) return;
  overdue_.clear();
  for (Index index = 0; index < records_.size(); ++index) {
    has_news_ |= add_observation(records_[index].ever, observations_[index]);
    count(records_[index], section, index, is_final);
  }
  if (is_final && pause_left_ > 0) --pause_left_;
  const bool has_breakdown = section.has(Section::Flag::breakdown);
  if (has_breakdown) {
    std::vector<RankBreakdown::Row> mine;
    for (const Record& record : records_) mine.push_back(row_of(record.ever));
    breakdown_ = RankBreakdown(mine, channel);
    for (Index index = 0; index < records_.size(); ++index) records_[index].position = index;
    has_news_ = false;
    credit_ = std::max(0, credit_ - kRoundsPerBreakdown);
  }
  if (has_breakdown || !section.has(Section::Flag::news)) ranks_as_of_ = round;
  credit_ = std::min(credit_ + 1, kMostCredit);
}

// A round in which a parameter is frozen neither counts nor ends a streak: GANs freeze in turns.
void Journal::count(Record& record, const Section& section, Index index, bool is_final) {
  const bool given = section.has(Section::Mark::given, index);
  const bool lacked = section.has(Section::Mark::lacked, index);
  record.seen += given || lacked;
  record.given += given;
  record.lacked += lacked;
  record.repeated += section.has(Section::Mark::repeated, index);
  record.late += section.has(Section::Mark::late, index);
  if (given) {
    record.patience = std::max(record.patience, kGapsOfPatience * record.streak);
    record.idle = record.streak = 0;
  } else if (lacked) {
    ++record.idle;
    if (is_final && ++record.streak >= record.patience) overdue_.push_back(index);
  }
}

std::optional<std::string> Journal::take_warning() {
  std::erase_if(overdue_, [&](Index index) { return records_[index].is_warned_of; });
  if (overdue_.empty() || pause_left_ > 0) return std::nullopt;
  for (Index index : overdue_) records_[index].is_warned_of = true;
  pause_left_ = pause_;
  pause_ *= 2;
  return describe_overdue() + " A rarely used expert needs no fix: this is said only once.";
}

void Journal::enforce(const Section& section, ControlChannel& channel) {
  if (!is_adopted_) return;
  if (section.any(Section::Mark::repeated)) {
    throw Error(Error::Kind::usage, describe_repeats(section, channel) + kStrictEnding);
  }
  if (overdue_.empty()) return;
  const std::string text = describe_overdue();
  for (Index index : overdue_) records_[index].streak = 0;
  throw Error(Error::Kind::usage,
              text + " Without strict=True, this is a warning." + kStrictEnding);
}

std::string Journal::describe_overdue() const {
  std::vector<std::string> names;
  int64_t rounds = records_[overdue_.front()].streak;
  for (Index index : overdue_) {
    names.push_back(names_[index]);
    rounds = std::min(rounds, records_[index].streak);
  }
  const std::string them = names.size() == 1 ? "it" : "them";
  std::string text = "For " + std::to_string(rounds) + " rounds, no rank has had a gradient for ";
  if (names.size() > 1) text += std::to_string(names.size()) + " parameters: ";
  text += name_parameters(names) + ". If the loss should depend on " + them;
  text += ", look for a layer that forward skips, an output that is dropped, or a detach(). ";
  return text + "If not, freeze " + them + " with requires_grad_(False).";
}

std::string Journal::describe_repeats(const Section& section, ControlChannel& channel) const {
  std::vector<Index> shown;
  std::vector<RankBreakdown::Row> mine;
  size_t repeated = 0;
  for (Index index = 0; index < records_.size(); ++index) {
    if (!section.has(Section::Mark::repeated, index)) continue;
    if (++repeated > kRepeatsShown) continue;
    shown.push_back(index);
    mine.push_back(row_of(observations_[index]));
  }
  const RankBreakdown breakdown(mine, channel);
  std::string text = "A gradient arrived more than once in this backward, for ";
  for (size_t at = 0; at < shown.size(); ++at) {
    const auto ranks = breakdown.ranks(breakdown.who(at, trait_of(Finding::Habit::repeated)));
    text += (at > 0 ? "; " : "") + names_[shown[at]] + " on " +
            (ranks ? name_ranks(*ranks) : "some ranks");
  }
  if (repeated > shown.size()) text += "; and " + std::to_string(repeated - shown.size()) + " more";
  return text +
         ". That happens when a parameter is used in two reentrant checkpoints, or in one and "
         "outside it. Pass use_reentrant=False to checkpoint(), or leave out strict=True: the mean "
         "is right without it.";
}

std::vector<Finding> Journal::findings() const {
  using Habit = Finding::Habit;
  std::map<std::pair<Habit, RankBreakdown::Who>, std::vector<Finding::Parameter>> found;
  for (Index index = 0; index < records_.size(); ++index) {
    const Record& record = records_[index];
    const auto who = [&](Habit habit) {
      return record.position ? breakdown_.who(*record.position, trait_of(habit))
                             : RankBreakdown::kNobody;
    };
    const auto add = [&](Habit habit, RankBreakdown::Who ranks, int64_t rounds) {
      if (rounds == 0) return;
      const int arrivals = record.position ? breakdown_.most_arrivals(*record.position) : 0;
      // The ledger knows that some rank had the habit: since the breakdown, or one that is lost.
      found[{habit, ranks == RankBreakdown::kNobody ? RankBreakdown::kSome : ranks}].push_back(
          {names_[index], rounds, record.seen, std::max(arrivals, record.repeated > 0 ? 2 : 0)});
    };
    add(Habit::repeated, who(Habit::repeated), record.repeated);
    add(Habit::late, who(Habit::late), record.late);
    if (record.idle == record.seen || record.idle >= record.patience) {
      add(Habit::unused, RankBreakdown::kAll, record.idle);
      continue;
    }
    if (record.lacked == 0) continue;
    // If the breakdown has "never" for all ranks, it is from before the first gradient.
    const bool has_never =
        who(Habit::never) != RankBreakdown::kNobody && who(Habit::never) != RankBreakdown::kAll;
    if (has_never) add(Habit::never, who(Habit::never), record.given);
    if (!has_never || who(Habit::sometimes) != RankBreakdown::kNobody) {
      add(Habit::sometimes, who(Habit::sometimes), record.given);
    }
  }
  std::vector<Finding> findings;
  for (auto& [key, parameters] : found) {
    findings.push_back({key.first, breakdown_.ranks(key.second), std::move(parameters)});
  }
  return findings;
}

}  // namespace bucketred
