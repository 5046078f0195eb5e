#include "core/roster.h"

#include <algorithm>
#include <unordered_map>

#include "core/error.h"

namespace bucketred {
namespace {

// One name's descriptor in each answer, or null where those ranks do not have it.
using Views = std::vector<const Descriptor*>;

struct Trait {
  const char* label;
  std::string (*describe)(const Descriptor&);
  const char* fix;
};

const Trait kTraits[] = {
    {"shape", [](const Descriptor& d) { return name_shape(d.shape); }, "Resize it"},
    {"dtype", [](const Descriptor& d) { return d.dtype; }, "Cast it"},
    {"layout", [](const Descriptor& d) { return d.layout; }, "Convert it"},
    {"device", [](const Descriptor& d) { return d.device; }, "Move it"},
    {"the module's device number",
     [](const Descriptor& d) { return std::to_string(d.device_slot); }, "Place it alike"},
    {"its gradient reduced", [](const Descriptor& d) { return d.route; },
     "Register the same comm hook"},
};

std::string name_sorted(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  return name_ranks(ranks);
}

void append(std::vector<int>& ranks, const Answer& answer) {
  ranks.insert(ranks.end(), answer.ranks.begin(), answer.ranks.end());
}

std::string explain_difference(const std::string& name, const Views& views,
                               const std::vector<Answer>& answers) {
  constexpr size_t kShown = 6;
  for (const Trait& trait : kTraits) {
    std::vector<Answer> kinds;
    for (size_t i = 0; i < views.size(); ++i) {
      if (views[i]->lazy) continue;
      const std::string text = trait.describe(*views[i]);
      auto kind = std::ranges::find(kinds, text, &Answer::text);
      if (kind == kinds.end()) kind = kinds.insert(kind, {text, {}});
      append(kind->ranks, answers[i]);
    }
    if (kinds.size() < 2) continue;
    std::string message = name + " has " + trait.label + " ";
    for (size_t i = 0; i < std::min(kinds.size(), kShown); ++i) {
      if (i > 0) message += i + 1 == kinds.size() ? " and " : ", ";
      message += kinds[i].text + " on " + name_sorted(kinds[i].ranks);
    }
    if (kinds.size() > kShown) message += " and others elsewhere";
    return message + ". " + trait.fix + " on every rank before the next forward.";
  }
  return "";
}

// Empty if the ranks agree.
std::string explain(const std::string& name, const Views& views,
                    const std::vector<Answer>& answers) {
  const Descriptor* first = views.front();
  const auto fits = [&](const Descriptor* view) { return view && view->fits(*first); };
  if (first && std::ranges::all_of(views, fits)) return "";
  std::vector<int> with, without;
  for (size_t i = 0; i < views.size(); ++i) append(views[i] ? with : without, answers[i]);
  if (without.empty()) return explain_difference(name, views, answers);
  return name + " is a parameter on " + name_sorted(with) + " but not on " + name_sorted(without) +
         ". Add or remove it on every rank before the next forward.";
}

RosterEntry combine(const Views& views, const std::vector<Answer>& answers) {
  const auto real = std::ranges::find(views, false, &Descriptor::lazy);
  const size_t source = real == views.end() ? 0 : real - views.begin();
  RosterEntry agreed{*views[source], answers[source].ranks.front()};
  for (const Descriptor* view : views) {
    agreed.trainable |= view->trainable;
    agreed.fresh |= view->fresh;
    agreed.unbucketed |= view->unbucketed;
    if (view->role == Role::cache) agreed.role = Role::cache;
  }
  return agreed;
}

// The descriptors of all answers by name, in order of first appearance.
struct Table {
  std::vector<std::pair<std::string, Views>> rows;
  std::unordered_map<std::string, size_t> places;
};

}  // namespace

Roster make_roster(const std::vector<Answer>& answers) {
  std::vector<std::vector<Descriptor>> lists;
  for (const Answer& answer : answers) {
    lists.push_back(decode(answer.text, name_sorted(answer.ranks)));
  }
  Table parameters, buffers;
  for (size_t answer = 0; answer < lists.size(); ++answer) {
    for (const Descriptor& descriptor : lists[answer]) {
      if (descriptor.role == Role::sharded) continue;
      Table& table = descriptor.role == Role::parameter ? parameters : buffers;
      const auto [place, is_new] = table.places.try_emplace(descriptor.name, table.rows.size());
      if (is_new) table.rows.emplace_back(descriptor.name, Views(answers.size()));
      table.rows[place->second].second[answer] = &descriptor;
    }
  }

  Roster roster;
  std::vector<std::string> faults;
  for (const auto& [name, views] : parameters.rows) {
    if (std::string fault = explain(name, views, answers); !fault.empty()) {
      faults.push_back(std::move(fault));
    } else {
      roster.parameters.push_back(combine(views, answers));
    }
  }
  if (!faults.empty()) {
    constexpr size_t kShown = 4;
    std::string message = faults.front();
    for (size_t i = 1; i < std::min(faults.size(), kShown); ++i) message += '\n' + faults[i];
    if (faults.size() > kShown) {
      message += '\n' + std::to_string(faults.size()) + " parameters differ in all.";
    }
    throw Error(Error::Kind::mismatch, message);
  }
  for (const auto& [name, views] : buffers.rows) {
    if (explain(name, views, answers).empty()) {
      roster.buffers.push_back(combine(views, answers));
    } else {
      roster.uneven.push_back(name);
    }
  }
  return roster;
}

}  // namespace bucketred
