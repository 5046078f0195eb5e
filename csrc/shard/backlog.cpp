#include "shard/backlog.h"

#include <algorithm>

#include "autograd/marker.h"
#include "comm/streams.h"

namespace bucketred {

// A flush makes two buckets of half a cap, and one for what its last gradient has added.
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
    std::vector<std::vector<Member>> kinds;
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

void Backlog::add_kind(ParamGroup& param_group, const std::vector<Member>& members) {
  std::vector<ShardSpec> cuts;
  for (const Member& member : members) cuts.push_back(member.shard->cut());
  const at::ScalarType wire = members.front().shard->wire();
  const c10::Device device = members.front().shard->device();
  FlagSink* sink = param_group.nonfinite.flag_sink();
  for (Shares& shares : param_group.lay_out(cuts, wire)) {
    const auto theirs = std::span(members).subspan(shares.first_member, shares.members);
    Scatter scatter{&param_group, {{std::move(shares)}, wire, device, param_group.is_cast, sink}};
    for (const Member& member : theirs) {
      scatter.members.push_back({member.shard, {}, member.adds});
      scatter.bucket.wholes.push_back(member.gradient);
      scatter.bucket.owners.push_back(member.shard.get());
    }
    waiting_.push_back(std::move(scatter));
  }
}

void Backlog::launch(bool is_early) {
  const auto is_on_cpu = [](const Scatter& scatter) { return scatter.bucket.device.is_cpu(); };
  while (!waiting_.empty()) {
    Scatter& next = waiting_.front();
    ParamGroup& param_group = *next.param_group;
    next.number = param_group.buckets;
    // If it throws no PeerLost, it has sent nothing.
    const auto send = [&] {
      const autograd::Marker marker("bucketred::launch bucket", next.number);
      next.work = param_group.transport.reduce_scatter_slices(next.bucket);
    };
    // Most likely there was no memory for it, and voiding the round has made room.
    if (!attempt(send)) {
      finish();
      send();
    }
    ++param_group.buckets;
    param_group.early_buckets += is_early;
    param_group.bytes += static_cast<int64_t>(next.bucket.buffer.nbytes());
    in_flight_.splice(in_flight_.end(), waiting_, waiting_.begin());
    finish(is_on_cpu(next) ? 1 : kBucketsOfABatch);
  }
  if (std::ranges::any_of(in_flight_, is_on_cpu)) finish();
}

void Backlog::finish(size_t but_for) {
  while (in_flight_.size() > but_for) {
    std::list<Scatter> oldest;  // It goes even if the wait throws.
    oldest.splice(oldest.end(), in_flight_, in_flight_.begin());
    Scatter& scatter = oldest.front();
    {
      const autograd::Marker marker("bucketred::wait for bucket", scatter.number);
      // Only this stream waits, and a void round unpacks nothing.
      Streams::use(scatter.bucket.buffer);
      scatter.work.wait();
    }
    const auto slice_of = [&](size_t number) {
      const Member& member = scatter.members[number];
      return ReduceScatterBucket::Slice{member.shard->gradient(), member.shard->start(),
                                        member.adds};
    };
    if (!is_void_) attempt([&] { scatter.bucket.unpack(slice_of); });
  }
}

void Backlog::void_round() {
  is_void_ = true;
  for (Scatter& scatter : waiting_) scatter.bucket.drop_wholes();
}

bool Backlog::attempt(c10::function_ref<void()> action) {
  try {
    action();
    return true;
  } catch (const Error&) {
    throw;
  } catch (const std::exception&) {
    if (!error_) error_ = std::current_exception();
    void_round();
    return false;
  }
}

}  // namespace bucketred
