#include "shard/scatter.h"

#include "autograd/marker.h"
#include "comm/streams.h"
#include "reducer/probe.h"

namespace bucketred {

Scatter::Scatter(ParamGroup& param_group, Shares shares, std::span<const Member> members)
    : param_group_(param_group),
      members_(members.begin(), members.end()),
      bucket_{{std::move(shares)},
              members.front().shard->wire(),
              members.front().shard->device(),
              param_group.is_cast,
              param_group.probe.flag_sink()} {
  for (Member& member : members_) {
    bucket_.wholes.push_back(std::move(member.gradient));
    bucket_.owners.push_back(member.shard.get());
  }
}

void Scatter::launch(bool is_early) {
  number_ = param_group_.buckets;
  const autograd::Marker marker("bucketred::launch bucket", number_);
  work_ = param_group_.transport.reduce_scatter_slices(bucket_);
  ++param_group_.buckets;
  param_group_.early_buckets += is_early;
  param_group_.bytes += static_cast<int64_t>(bucket_.buffer.nbytes());
}

void Scatter::wait() {
  const autograd::Marker marker("bucketred::wait for bucket", number_);
  Streams::use(bucket_.buffer);  // Only this stream waits, and a void round unpacks nothing.
  work_.wait();
}

void Scatter::deliver() {
  bucket_.unpack([&](size_t number) {
    const Member& member = members_[number];
    return ReduceScatterBucket::Slice{member.shard->gradient(), member.shard->start(), member.adds};
  });
}

}  // namespace bucketred
