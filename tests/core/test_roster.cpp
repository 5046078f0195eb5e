#include <algorithm>

#include "support.h"

namespace bucketred::testing {
namespace {

using Module = std::vector<Descriptor>;

// Takes each rank's module.
Roster agree_on(const std::vector<Module>& modules) {
  std::vector<Answer> answers;
  for (int rank = 0; rank < std::ssize(modules); ++rank) {
    const std::string text = encode(modules[rank]);
    auto answer = std::ranges::find(answers, text, &Answer::text);
    if (answer == answers.end()) answer = answers.insert(answer, {text, {}});
    answer->ranks.push_back(rank);
  }
  return make_roster(answers);
}

std::string complaint(const std::vector<Module>& modules) {
  return mismatch_of([&] { agree_on(modules); }).value_or("no error");
}

std::vector<std::string> names_of(const std::vector<RosterEntry>& tensors) {
  std::vector<std::string> names;
  for (const RosterEntry& tensor : tensors) names.push_back(tensor.name);
  return names;
}

template <typename T>
Descriptor with(Descriptor descriptor, T Descriptor::* field, std::type_identity_t<T> value) {
  descriptor.*field = std::move(value);
  return descriptor;
}

Descriptor sized(int64_t size) { return parameter("w", {size}); }
Descriptor lazy() { return with(parameter("w", {0}), &Descriptor::lazy, true); }

Descriptor buffer(std::string name, int64_t size, Role role = Role::buffer) {
  return with(parameter(std::move(name), {size}), &Descriptor::role, role);
}

TEST(the_roster_matches_by_name_and_keeps_the_order_of_rank_0) {
  const Descriptor a = parameter("a", {1}), b = parameter("b", {2}), mean = buffer("mean", 3);
  const Roster roster = agree_on({{b, mean, a}, {a, b, mean}});
  CHECK_EQ(names_of(roster.parameters), {"b", "a"});
  CHECK_EQ(names_of(roster.buffers), {"mean"});
  CHECK(roster.uneven.empty());
  CHECK(agree_on({{}, {}}).parameters.empty());
}

TEST(a_shape_mismatch_names_the_parameter_the_shapes_and_the_ranks) {
  const Module usual = {parameter("decoder.embed.weight", {32000, 512})};
  CHECK_EQ(complaint({usual, usual, usual, {parameter("decoder.embed.weight", {32008, 512})}}),
           "decoder.embed.weight has shape [32000, 512] on ranks 0-2 and [32008, 512] on rank 3. "
           "Resize it on every rank before the next forward.");
}

// The message must have these parts in this order, starting with the first and ending with the
// last.
void check_reads(const std::string& message, const std::vector<std::string>& parts) {
  size_t at = 0;
  for (const std::string& part : parts) {
    at = message.find(part, at);
    if (at == std::string::npos) fail(__FILE__, __LINE__, message + "\n  lacks: " + part);
    at += part.size();
  }
  CHECK(message.starts_with(parts.front()) && message.ends_with(parts.back()));
}

TEST(each_kind_of_mismatch_has_its_own_remedy) {
  const Descriptor w = sized(2);
  const std::string ending = " on every rank before the next forward.";
  check_reads(complaint({{w}, {with(w, &Descriptor::dtype, "float16")}}),
              {"w has dtype float32 on rank 0 and ", "float16 on rank 1. Cast it" + ending});
  check_reads(complaint({{w}, {with(w, &Descriptor::layout, "sparse")}}),
              {"w has layout strided on rank 0 and ", "sparse on rank 1. Convert it" + ending});
  check_reads(complaint({{w}, {with(w, &Descriptor::device, "cuda")}}),
              {"w has device cpu on rank 0 and ", "cuda on rank 1. Move it" + ending});
  check_reads(complaint({{w}, {with(w, &Descriptor::device_slot, 1)}}),
              {"w has the module's device number 0 on rank 0 and ",
               "1 on rank 1. Place it alike" + ending});
}

TEST(equal_element_counts_do_not_excuse_different_shapes) {
  check_reads(complaint({{parameter("w", {2, 3})}, {parameter("w", {3, 2})}}),
              {"w has shape [2, 3] on rank 0", "[3, 2] on rank 1", "."});
}

TEST(ranks_that_share_a_shape_are_named_together_whatever_else_differs) {
  const Descriptor frozen = with(sized(1), &Descriptor::trainable, false);
  check_reads(complaint({{sized(1)}, {frozen}, {sized(1)}, {sized(2)}, {sized(3)}}),
              {"w has shape [1] on ranks 0-2, ", "[2] on rank 3 and ", "[3] on rank 4. ", "."});
}

TEST(a_mismatch_shows_six_shapes_at_most) {
  std::vector<Module> modules;
  for (int rank = 0; rank < 9; ++rank) modules.push_back({sized(rank)});
  check_reads(complaint(modules), {"w has ", "[5] on rank 5 and others elsewhere. Resize it", "."});
}

TEST(a_mismatch_shows_four_parameters_and_counts_the_rest) {
  std::vector<Module> modules(2);
  for (const char* name : {"a", "b", "c", "d", "e", "f"}) {
    for (int rank : {0, 1}) modules[rank].push_back(parameter(name, {rank}));
  }
  const std::string message = complaint(modules);
  check_reads(message, {"a has", "\nb has", "\nc has", "\nd has", "\n6 parameters differ in all."});
  CHECK_EQ(std::ranges::count(message, '\n'), 4);
}

TEST(a_parameter_that_some_ranks_lack_is_a_mismatch) {
  CHECK_EQ(complaint({{}, {sized(1)}, {}, {sized(2)}}),
           "w is a parameter on ranks 1, 3 but not on ranks 0, 2. "
           "Add or remove it on every rank before the next forward.");
  for (Role role : {Role::buffer, Role::sharded}) {
    check_reads(complaint({{sized(1)}, {buffer("w", 1, role)}}),
                {"w is a parameter on rank 0 but not on rank 1.", "."});
  }
}

TEST(a_flag_is_set_in_the_roster_if_any_rank_set_it) {
  const Descriptor plain = with(sized(2), &Descriptor::trainable, false);
  for (auto flag : {&Descriptor::trainable, &Descriptor::fresh, &Descriptor::unbucketed}) {
    const Descriptor flagged = with(plain, flag, true);
    CHECK(agree_on({{plain}, {flagged}, {plain}}).parameters.at(0) == flagged);
    CHECK(agree_on({{flagged}, {plain}}).parameters.at(0) == flagged);
  }
}

TEST(ranks_may_differ_in_element_order_and_rank_0_decides) {
  const Descriptor w = parameter("w", {2, 3});
  const RosterEntry agreed =
      agree_on({{with(w, &Descriptor::order, {1, 0})}, {w}}).parameters.at(0);
  CHECK_EQ(agreed.order, {1, 0});
  CHECK_EQ(agreed.source, 0);
}

TEST(a_lazy_parameter_comes_from_the_lowest_rank_that_has_made_it) {
  const RosterEntry agreed =
      agree_on({{lazy()}, {lazy()}, {sized(5)}, {sized(5)}}).parameters.at(0);
  CHECK(!agreed.lazy);
  CHECK_EQ(agreed.shape, {5});
  CHECK_EQ(agreed.source, 2);
  CHECK(agree_on({{lazy()}, {lazy()}}).parameters.at(0).lazy);
}

TEST(lazy_ranks_are_left_out_of_a_mismatch_between_the_others) {
  check_reads(complaint({{lazy()}, {sized(5)}, {sized(6)}}),
              {"w has shape [5] on rank 1 and ", "[6] on rank 2. ", "."});
}

TEST(buffers_that_differ_between_ranks_are_left_alone) {
  const Roster roster = agree_on({{buffer("rotary", 8), buffer("mean", 2), buffer("mine", 1)},
                                  {buffer("rotary", 9), buffer("mean", 2), buffer("yours", 1)}});
  CHECK_EQ(names_of(roster.buffers), {"mean"});
  CHECK_EQ(roster.uneven, {"rotary", "mine", "yours"});
}

TEST(a_buffer_that_is_a_cache_on_any_rank_is_one_on_all) {
  CHECK(agree_on({{buffer("b", 2)}, {buffer("b", 2, Role::cache)}}).buffers.at(0).role ==
        Role::cache);
}

TEST(shards_may_differ_and_stay_out_of_the_roster) {
  const Roster roster =
      agree_on({{buffer("flat", 5, Role::sharded)}, {buffer("flat", 4, Role::sharded)}});
  CHECK(roster.parameters.empty() && roster.buffers.empty() && roster.uneven.empty());
}

}  // namespace
}  // namespace bucketred::testing
