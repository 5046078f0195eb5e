#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <map>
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
  RankBreakdown(std::span<const Row> mine, ControlChannel& channel) : who_(mine.size()) {
    // A word has a bit for each trait that a rank has, then for each that it has not, and then one
    // whose place is the number of arrivals, so that OR keeps the highest.
    static_assert(2 * kTraits + kMostArrivals == 63);
    for (int rank = 0; rank < channel.size(); ++rank) labels_.push_back(channel.label(rank));
    std::vector<uint64_t> words;
    for (const Row& row : mine) {
      uint64_t word = uint64_t{1} << (2 * kTraits + std::min(row.arrivals, kMostArrivals));
      for (size_t trait = 0; trait < kTraits; ++trait) {
        word |= uint64_t{1} << (row.traits[trait] ? trait : kTraits + trait);
      }
      words.push_back(word);
    }
    channel.all_reduce_or({"the census of gradients"}, words);

    for (size_t position = 0; position < words.size(); ++position) {
      const uint64_t word = words[position];
      arrivals_.push_back(static_cast<uint8_t>(std::bit_width(word >> (2 * kTraits + 1))));
      for (size_t trait = 0; trait < kTraits; ++trait) {
        const bool some_have = word >> trait & 1, some_have_not = word >> (kTraits + trait) & 1;
        who_[position][trait] = !some_have ? kNobody : some_have_not ? kSome : kAll;
      }
    }
    tell_apart(mine, channel);
  }

  Who who(size_t position, size_t trait) const { return who_[position][trait]; }
  int most_arrivals(size_t position) const { return arrivals_[position]; }

  // Their labels, or nothing for kSome.
  std::optional<std::vector<int>> ranks(Who who) const {
    if (who == kSome) return std::nullopt;
    std::vector<int> found;
    for (size_t rank = 0; rank < labels_.size() && who != kNobody; ++rank) {
      if (who == kAll || (sets_[who][rank / 64] >> rank % 64 & 1)) found.push_back(labels_[rank]);
    }
    return found;
  }

 private:
  void tell_apart(std::span<const Row> mine, ControlChannel& channel) {
    const size_t width = (labels_.size() + 63) / 64;
    const auto rank = static_cast<size_t>(channel.rank());
    std::vector<Who*> asked;
    std::vector<uint64_t> bits;
    for (size_t trait = 0; trait < kTraits; ++trait) {
      for (size_t position = 0; position < who_.size(); ++position) {
        if (who_[position][trait] != kSome || bits.size() + width > kMostWords) continue;
        asked.push_back(&who_[position][trait]);
        bits.resize(bits.size() + width);
        bits[bits.size() - width + rank / 64] = uint64_t{mine[position].traits[trait]} << rank % 64;
      }
    }
    if (asked.empty()) return;
    channel.all_reduce_or({"the census of ranks"}, bits);

    std::map<std::vector<uint64_t>, Who> known;
    for (size_t number = 0; number < asked.size(); ++number) {
      const std::span<const uint64_t> set = std::span(bits).subspan(number * width, width);
      const auto [place, is_new] =
          known.try_emplace({set.begin(), set.end()}, static_cast<Who>(sets_.size()));
      if (is_new) sets_.push_back(place->first);
      *asked[number] = place->second;
    }
  }

  std::vector<int> labels_;
  std::vector<std::array<Who, kTraits>> who_;
  std::vector<uint8_t> arrivals_;
  std::vector<std::vector<uint64_t>> sets_;  // By Who, a bit for each rank.
};

}  // namespace bucketred
