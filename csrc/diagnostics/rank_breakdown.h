#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/control_channel.h"

namespace bucketred {

// Which ranks have which traits, for a list of parameters. All ranks hold the same one, and never
// change it.
//
// One exchange says which traits some ranks have and others have not. Only those need another, with
// a bit for each rank. That is cut off at `kMostWords`, so thousands of ranks with thousands of
// experts learn no more than "some ranks" for the last traits.
class RankBreakdown {
 public:
  static constexpr size_t kTraits = 4;
  static constexpr size_t kMostWords = 8192;
  static constexpr int kMostArrivals = 55;  // It stands for that many or more.

  struct Row {
    std::array<bool, kTraits> traits = {};
    int arrivals = 0;
  };

  // Stands for a set of ranks. Equal sets have equal numbers.
  using Who = int32_t;
  static constexpr Who kNobody = -1, kAll = -2, kSome = -3;

  RankBreakdown() = default;

  // Collective. Every rank gives as many rows.
  RankBreakdown(std::span<const Row> mine, ControlChannel& channel);

  Who who(size_t position, size_t trait) const { return who_[position][trait]; }
  int most_arrivals(size_t position) const { return arrivals_[position]; }

  // Their labels, or nothing for kSome.
  std::optional<std::vector<int>> ranks(Who who) const;

 private:
  void tell_apart(std::span<const Row> mine, ControlChannel& channel);

  std::vector<int> labels_;
  std::vector<std::array<Who, kTraits>> who_;
  std::vector<uint8_t> arrivals_;
  std::vector<std::vector<uint64_t>> sets_;  // By Who, a bit for each rank.
};

}  // namespace bucketred
