#include "shard/scatter.h"

#include "autograd/marker.h"
#include "kernels/pack.h"
#include "kernels/sum.h"
#include "reducer/probe.h"
#include "reducer/streams.h"
#include "shard/messages.h"

namespace bucketred {

using Reach = Transport::Reach;

Scatter::Scatter(ParamGroup& param_group, Shares shares, std::span<const Member> members)
    : param_group_(param_group),
      shares_(std::move(shares)),
      members_(members.begin(), members.end()),
      reach_(param_group.transport.reach(device())),
      scaling_(Scaling::of(reach_ != Reach::collectives, param_group.is_cast,
                           members.front().shard->wire(), param_group.transport.size())) {}

void Scatter::launch(bool is_early) {
  const autograd::Marker marker("bucketred::launch bucket", param_group_.buckets);
  number_ = param_group_.buckets;
  Transport& transport = param_group_.transport;
  all_ = allocate(transport.size());
  mine_ = share_of(transport.rank());
  pack();
  if (reach_ == Reach::pairs) flight_ = send_in_pairs();
  if (reach_ == Reach::collectives) {
    drop_gradients();
    flight_ = transport.scatter(all_, mine_);
  }
  ++param_group_.buckets;
  param_group_.early_buckets += is_early;
  param_group_.bytes += static_cast<int64_t>(all_.nbytes());
}

at::Tensor Scatter::allocate(int shares) const {
  return param_group_.transport.allocate(shares * shares_.share, members_.front().shard->wire(),
                                         device());
}

at::Tensor Scatter::share_of(int rank) const {
  return all_.narrow(0, rank * shares_.share, shares_.share);
}

const at::Tensor* Scatter::unpacked(const Run& run) const {
  const at::Tensor& gradient = members_[run.member].gradient;
  if (reach_ == Reach::collectives || !gradient.defined()) return nullptr;
  if (param_group_.probe.is_on()) return nullptr;
  if (gradient.dtype() != all_.dtype() || scaling_.before != 1) return nullptr;
  const bool is_mine = run.rank == param_group_.transport.rank();
  return is_mine || (reach_ == Reach::pairs && is_long(run, all_)) ? &gradient : nullptr;
}

// All that is not a gradient counts as zeros: the others' places, and the padding.
void Scatter::pack() {
  const int ranks = param_group_.transport.size();
  const int64_t share = shares_.share;
  std::vector<kernels::Piece> pieces;
  std::vector<Probe::Source> sources;
  std::vector<int64_t> filled(ranks);
  const auto fill_up_to = [&](int rank, int64_t end) {
    if (end == filled[rank]) return;
    pieces.push_back({nullptr, rank * share + filled[rank], end - filled[rank], {}});
  };
  for (const Run& run : shares_.runs) {
    const at::Tensor& gradient = members_[run.member].gradient;
    if (!gradient.defined()) continue;
    fill_up_to(run.rank, run.offset);
    filled[run.rank] = run.offset + run.numel;
    if (unpacked(run)) continue;
    sources.resize(pieces.size());
    sources.push_back(members_[run.member].shard.get());
    pieces.push_back({&gradient, run.rank * share + run.offset, run.numel, {}, run.start});
  }
  for (int rank = 0; rank < ranks; ++rank) fill_up_to(rank, share);
  for (const Member& member : members_) Streams::use(member.gradient);
  sources.resize(pieces.size());
  param_group_.probe.pack(
      pieces, all_, scaling_.before, [&](size_t number) { return sources[number]; },
      kernels::Launcher::cached);
}

std::unique_ptr<Work> Scatter::send_in_pairs() {
  Transport& transport = param_group_.transport;
  Messages sent(transport.size()), received(transport.size());
  terms_.assign(transport.size(), mine_);
  for (int other = 0; other < transport.size(); ++other) {
    if (other == transport.rank()) continue;
    terms_[other] = allocate(1);
    received[other] = messages_of(shares_, transport.rank(), terms_[other]);
    sent[other] =
        messages_of(shares_, other, share_of(other), [&](const Run& run) { return unpacked(run); });
  }
  return transport.exchange(sent, received);
}

void Scatter::wait() {
  const autograd::Marker marker("bucketred::wait for bucket", number_);
  Streams::use(all_);  // Only this stream waits, and a void round delivers nothing.
  if (flight_) return flight_->wait();
  for (const at::Tensor& theirs : param_group_.transport.show(all_)) {
    terms_.push_back(theirs.narrow(0, mine_.storage_offset(), shares_.share));
  }
}

// In the order of the ranks, so that every transport gives the same bits.
void Scatter::add_up(const Run& run, void* target) const {
  const int64_t width = all_.element_size();
  const auto at = [&](const at::Tensor& tensor, int64_t element) {
    return static_cast<const char*>(tensor.const_data_ptr()) + element * width;
  };
  std::vector<kernels::Addend> addends;
  for (const at::Tensor& term : terms_) addends.push_back({at(term, run.offset), scaling_.during});
  if (const at::Tensor* gradient = unpacked(run))
    addends[run.rank].values = at(*gradient, run.start);
  kernels::sum(kernels::type_of(all_).value(), addends, {&target, 1}, run.numel * width);
}

void Scatter::deliver() {
  std::vector<at::Tensor> slices(members_.size());
  std::vector<kernels::Piece> set, added;
  const int rank = param_group_.transport.rank();
  for (const Run& run : shares_.runs) {
    if (run.rank != rank) continue;
    const Member& member = members_[run.member];
    const at::Tensor& slice = slices[run.member] = member.shard->gradient();
    const int64_t start = run.start - member.shard->start();
    if (reach_ != Reach::collectives) {
      const bool is_all = !member.adds && slice.dtype() == all_.dtype() && scaling_.after == 1;
      auto* base = static_cast<char*>((is_all ? slice : mine_).data_ptr());
      add_up(run, base + (is_all ? start : run.offset) * all_.element_size());
      if (is_all) continue;
    }
    Streams::use(slice);
    (member.adds ? added : set).push_back({&slice, run.offset, run.numel, {}, start});
  }
  kernels::move(kernels::Mode::unpack, set, mine_, scaling_.after);
  kernels::move(kernels::Mode::add, added, mine_, scaling_.after);
}

void Scatter::drop_gradients() {
  for (Member& member : members_) member.gradient.reset();
}

}  // namespace bucketred
