#include "core/plan.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <tuple>

namespace bucketred {
namespace {

void append_buckets(Plan& plan, std::span<const RosterEntry> parameters,
                    std::span<const Index> order, const Caps& caps, bool at_end) {
  struct Draft {
    BucketPlan bucket;
    int64_t cap;
    size_t last_position;
  };
  std::vector<Draft> drafts;
  std::map<std::tuple<int32_t, std::string_view, int32_t>, size_t> open;

  for (size_t position = 0; position < order.size(); ++position) {
    const RosterEntry& parameter = parameters[order[position]];
    auto [place, is_new] = open.try_emplace(
        {parameter.wire_type, parameter.device, parameter.device_slot}, drafts.size());
    if (is_new) {
      const size_t number = std::min(plan.buckets.size() + drafts.size(), caps.size() - 1);
      drafts.push_back({{{}, 0, at_end}, caps[number], 0});
    }
    Draft& draft = drafts[place->second];
    const int64_t step = std::max<int64_t>(1, kAlignment / parameter.wire_bytes);
    const int64_t offset = (draft.bucket.numel + step - 1) / step * step;
    draft.bucket.members.push_back({order[position], offset, parameter.numel()});
    draft.bucket.numel = offset + parameter.numel();
    draft.last_position = position;
    if (draft.bucket.numel * parameter.wire_bytes >= draft.cap) open.erase(place);
  }

  // A bucket is ready when its last member is, and it holds back all that follow it.
  std::ranges::sort(drafts, {}, &Draft::last_position);
  for (Draft& draft : drafts) {
    uint32_t number = 0;
    for (const Member& member : draft.bucket.members) {
      plan.member_of[member.index] = number++;
      plan.bucket_of[member.index] = static_cast<int32_t>(plan.buckets.size());
    }
    plan.buckets.push_back(std::move(draft.bucket));
  }
}

}  // namespace

Plan make_plan(std::span<const RosterEntry> parameters, std::span<const Index> early,
               std::span<const Index> late, const Caps& caps) {
  Plan plan;
  plan.bucket_of.assign(parameters.size(), Plan::kOutside);
  plan.member_of.resize(parameters.size());
  append_buckets(plan, parameters, early, caps, false);
  append_buckets(plan, parameters, late, caps, true);
  return plan;
}

}  // namespace bucketred
