#include "core/placement.h"
#include "support.h"

namespace bucketred::testing {
namespace {

// Takes each rank's slices.
std::vector<ReplicaSet> replica_sets(const std::vector<std::vector<Descriptor>>& by_rank) {
  std::vector<Answer> answers;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    answers.push_back({encode(by_rank[rank]), {rank}});
  }
  return find_replica_sets(answers);
}

TEST(a_slice_is_replicated_over_the_ranks_that_hold_it) {
  const Descriptor even = parameter("even", {2}), odd = parameter("odd", {3});
  const Descriptor shared = parameter("shared", {1}), own = parameter("own", {1});
  const auto sets =
      replica_sets({{even, shared}, {shared, odd, own}, {even, shared}, {odd, shared}});
  CHECK_EQ(sets.size(), size_t{3});
  CHECK(sets[0].placement.reduced_over() == kAllRanks);
  for (const ReplicaSet& set : sets) {
    const std::string& name = set.slices.at(0).name;
    CHECK_EQ(*set.placement.divisor, name == "shared" ? 4 : 2);
    CHECK_EQ(set.position_of(2).has_value(), name != "odd");
    CHECK_EQ(set.position_of(3).has_value(), name != "even");
  }
}

TEST(replicas_of_a_slice_that_differ_are_an_error_that_names_their_ranks) {
  const auto place = [] { replica_sets({{}, {parameter("w", {3})}, {parameter("w", {4})}}); };
  CHECK_EQ(mismatch_of(place).value_or("no error"),
           "w has shape [3] on rank 1 and [4] on rank 2. Resize it on every rank before the next "
           "forward.");
}

}  // namespace
}  // namespace bucketred::testing
