#include "zero/scatter.h"

#include "kernels/pack.h"
#include "kernels/sum.h"
#include "reducer/streams.h"
#include "zero/messages.h"

namespace bucketred {

Scatter::Scatter(Lane& lane, Shares shares, std::span<const Member> members)
    : lane_(lane),
      shares_(std::move(shares)),
      members_(members.begin(), members.end()),
      goes_in_pairs_(lane.transport.goes_in_pairs(device())),
      scaling_(Scaling::of(goes_in_pairs_ || lane.transport.takes_terms(device()), lane.is_cast,
                           members.front().shard->wire(), lane.transport.size())) {}

void Scatter::launch(bool is_early) {
  Transport& transport = lane_.transport;
  all_ = allocate(transport.size());
  mine_ = share_of(transport.rank());
  const Term term = pack();
  if (goes_in_pairs_) {
    flight_ = send_in_pairs();
  } else {
    drop_gradients();
    flight_ = transport.scatter(all_, mine_, term);
  }
  ++lane_.buckets;
  lane_.early_buckets += is_early;
  lane_.bytes += static_cast<int64_t>(all_.nbytes());
}

at::Tensor Scatter::allocate(int shares) const {
  return lane_.transport.allocate(shares * shares_.share, members_.front().shard->wire(), device());
}

at::Tensor Scatter::share_of(int rank) const {
  return all_.narrow(0, rank * shares_.share, shares_.share);
}

const at::Tensor* Scatter::unpacked(const Run& run) const {
  const at::Tensor& gradient = members_[run.member].gradient;
  const bool is_ready = gradient.defined() && gradient.dtype() == all_.dtype();
  return goes_in_pairs_ && is_ready && scaling_.before == 1 && is_long(run, all_) ? &gradient
                                                                                  : nullptr;
}

// All that is not a gradient counts as zeros: the others' places, and the padding.
Term Scatter::pack() {
  Transport& transport = lane_.transport;
  const int64_t share = shares_.share;
  std::vector<kernels::Piece> pieces;
  Term term{scaling_.during, {}};
  std::vector<int64_t> filled(transport.size());
  const auto fill_up_to = [&](int rank, int64_t end) {
    if (end == filled[rank]) return;
    const Extent blank{rank * share + filled[rank], end - filled[rank]};
    transport.takes_terms(device()) ? term.blanks.push_back(blank)
                                    : pieces.push_back({nullptr, blank.offset, blank.numel, {}});
  };
  for (const Run& run : shares_.runs) {
    const at::Tensor& gradient = members_[run.member].gradient;
    if (!gradient.defined()) continue;
    fill_up_to(run.rank, run.offset);
    filled[run.rank] = run.offset + run.numel;
    if (unpacked(run)) continue;
    pieces.push_back({&gradient, run.rank * share + run.offset, run.numel, {}, run.start});
  }
  for (int rank = 0; rank < transport.size(); ++rank) fill_up_to(rank, share);
  for (const Member& member : members_) Streams::use(member.gradient);
  kernels::move(kernels::Mode::pack, pieces, all_, scaling_.before, kernels::Launcher::cached);
  return term;
}

std::unique_ptr<Flight> Scatter::send_in_pairs() {
  Transport& transport = lane_.transport;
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

// In the order of the ranks, as shared memory does.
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
  const int rank = lane_.transport.rank();
  for (const Run& run : shares_.runs) {
    if (run.rank != rank) continue;
    const Member& member = members_[run.member];
    const at::Tensor& slice = slices[run.member] = member.shard->gradient();
    const int64_t start = run.start - member.shard->start();
    if (goes_in_pairs_) {
      const bool is_all = !member.adds && slice.dtype() == all_.dtype() && scaling_.after == 1;
      auto* base = static_cast<char*>((is_all ? slice : mine_).data_ptr());
      add_up(run, base + (is_all ? start : run.offset) * all_.element_size());
      if (is_all) continue;
    }
    Streams::use(slice);
    (member.adds ? added : set).push_back({&slice, run.offset, run.numel, {}, start});
  }
  Streams::use(mine_);
  kernels::move(kernels::Mode::unpack, set, mine_, scaling_.after);
  kernels::move(kernels::Mode::add, added, mine_, scaling_.after);
}

void Scatter::drop_gradients() {
  for (Member& member : members_) member.gradient.reset();
}

}  // namespace bucketred
