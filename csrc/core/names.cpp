#include "core/names.h"

#include <algorithm>
#include <map>
#include <vector>

namespace bucketred {
namespace {

constexpr size_t kNamesShown = 6, kChoicesShown = 8;

// A name, cut at its dots. Once folded, it stands for `count` of them.
struct Pattern {
  std::vector<std::string> parts;
  size_t count = 1;
};

Pattern pattern_of(const std::string& name) {
  Pattern pattern{{""}};
  for (char letter : name) {
    letter == '.' ? void(pattern.parts.emplace_back()) : pattern.parts.back().push_back(letter);
  }
  return pattern;
}

bool is_numeral(const std::string& part) {
  return !part.empty() && part.size() < 10 && (part[0] != '0' || part.size() == 1) &&
         std::ranges::all_of(part, [](char letter) { return '0' <= letter && letter <= '9'; });
}

std::string brace(const std::vector<std::string>& choices) {
  if (choices.size() == 1) return choices.front();
  std::string text = "{";
  for (size_t first = 0, shown = 0; first < choices.size(); ++shown) {
    if (shown > 0) text += ",";
    if (shown == kChoicesShown) return text + "...}";
    size_t last = first;
    while (last + 1 < choices.size() && is_numeral(choices[last]) &&
           choices[last + 1] == std::to_string(std::stol(choices[last]) + 1)) {
      ++last;
    }
    text += choices[first];
    if (last > first) text.append("-").append(choices[last]);
    first = last + 1;
  }
  return text + "}";
}

// Joins the patterns that differ only in the part that is `back` parts from the end.
std::vector<Pattern> fold_part(const std::vector<Pattern>& patterns, size_t back) {
  std::vector<Pattern> folded;
  std::vector<std::vector<std::string>> choices;
  std::map<std::vector<std::string>, size_t> places;
  for (const Pattern& pattern : patterns) {
    std::vector<std::string> rest = pattern.parts;
    std::string choice;
    if (back < rest.size()) std::swap(choice, rest[rest.size() - 1 - back]);
    const auto [place, is_new] = places.try_emplace(rest, folded.size());
    if (is_new) {
      folded.push_back({std::move(rest), 0});
      choices.emplace_back();
    }
    folded[place->second].count += pattern.count;
    choices[place->second].push_back(std::move(choice));
  }
  for (size_t at = 0; at < folded.size(); ++at) {
    std::vector<std::string>& parts = folded[at].parts;
    if (back < parts.size()) parts[parts.size() - 1 - back] = brace(choices[at]);
  }
  return folded;
}

}  // namespace

std::string name_parameters(std::span<const std::string> names) {
  std::vector<Pattern> patterns;
  size_t depth = 0;
  for (const std::string& name : names) {
    depth = std::max(depth, patterns.emplace_back(pattern_of(name)).parts.size());
  }
  for (size_t back = 0; back < depth && names.size() > kNamesShown; ++back) {
    patterns = fold_part(patterns, back);
  }

  std::string text;
  size_t left = names.size();
  for (size_t at = 0; at < std::min(patterns.size(), kNamesShown); ++at) {
    if (at > 0) text += at + 1 == patterns.size() ? " and " : ", ";
    for (const std::string& part : patterns[at].parts) text.append(part).append(".");
    text.pop_back();
    left -= patterns[at].count;
  }
  return left == 0 ? text : text + " and " + std::to_string(left) + " more";
}

}  // namespace bucketred
