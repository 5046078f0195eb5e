#include "shard/backlog.h"

#include <algorithm>

#include "comm/streams.h"

namespace bucketred {

// Two half caps, and what the last gradient has added.
constexpr size_t kBucketsOfABatch = 3;

void add_gradient(Gradients& gradients, size_t number, at::Tensor gradient) {
  const auto [place, is_new] = gradients.try_emplace(number, gradient);
  if (is_new) return;
  Streams::use(place->second);
  Streams::use(gradient);
  place->second = place->second.add(gradient);
}

void Backlog::add(std::span<ParamGroup* const> param_groups, std::span<const size_t> due,
                  Gradients& held) {
  size_t base = 0;
  for (ParamGroup* param_group : param_groups) {
    // A bucket has one type and one device. They come in order of appearance, as on all ranks.
    std::vector<std::vector<Scatter::Member>> kinds;
    for (; !due.empty() && due.front() < base + param_group->shards.size(); due = due.subspan(1)) {
      const std::shared_ptr<Shard>& shard = param_group->shards[due.front() - base];
      auto kind = std::ranges::find_if(kinds, [&](const auto& members) {
        const Shard& other = *members.front().shard;
        return other.wire() == shard->wire() && other.device() == shard->device();
      });
      if (kind == kinds.end()) kind = kinds.emplace(kind);
      auto mine = held.extract(due.front());
      kind->push_back({shard, mine && !is_void_ ? mine.mapped() : at::Tensor(), shard->expect()});
      if (param_group->was_sent[shard->index]) {
        param_group->bytes_resent +=
            shard->cut().numel * static_cast<int64_t>(elementSize(shard->wire()));
        if (mine) param_group->was_late[shard->index] = true;
      }
      param_group->was_sent[shard->index] = true;
    }
    for (const auto& members : kinds) add_kind(*param_group, members);
    base += param_group->shards.size();
  }
}

void Backlog::add_kind(ParamGroup& param_group, const std::vector<Scatter::Member>& members) {
  std::vector<ShardSpec> cuts;
  for (const Scatter::Member& member : members) cuts.push_back(member.shard->cut());
  for (Shares& shares : param_group.lay_out(cuts, members.front().shard->wire())) {
    const auto theirs = std::span(members).subspan(shares.first_member, shares.members);
    waiting_.push_back(std::make_unique<Scatter>(param_group, std::move(shares), theirs));
  }
}

void Backlog::launch(bool is_early) {
  while (!waiting_.empty()) {
    Scatter& next = *waiting_.front();
    // Most likely there was no memory for it, and voiding the round has made room.
    if (!attempt([&] { next.launch(is_early); })) {
      land();
      next.launch(is_early);
    }
    in_flight_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
    land(next.device().is_cpu() ? 1 : kBucketsOfABatch);
  }
  if (std::ranges::any_of(in_flight_, [](const auto& each) { return each->device().is_cpu(); })) {
    land();
  }
}

void Backlog::land(size_t but_for) {
  while (in_flight_.size() > but_for) {
    const std::unique_ptr<Scatter> landing = std::move(in_flight_.front());
    in_flight_.pop_front();
    landing->wait();
    if (!is_void_) attempt([&] { landing->deliver(); });
  }
}

void Backlog::void_round() {
  is_void_ = true;
  for (const auto& scatter : waiting_) scatter->drop_gradients();
}

}  // namespace bucketred
