#include "replicate/settle.h"

#include <deque>

#include "autograd/marker.h"
#include "reducer/sparse.h"

namespace bucketred {
namespace {

using Mark = Section::Mark;

// Parameters whose gradient is sparse on every rank that has one. Returns those that have no sparse
// sum after all.
std::vector<Index> settle_sparse(const std::vector<Index>& indices, const Bucket::Context& context,
                                 Counts& counts) {
  std::vector<SparseTerm> terms;
  for (Index index : indices) {
    const Slot& slot = *context.inventory.parameter(index);
    context.streams.join(slot.tensor.device());
    context.memory.attempt([&] { context.probe.inspect_sparse(slot); });
    terms.push_back({slot.grad(), slot.descriptor.shape, slot.exact_type(), slot.tensor.device()});
  }
  const std::vector<at::Tensor> means = sum_sparse(
      terms, 1.0 / context.divisor(), context.transport, context.memory, counts.bytes_sent);
  std::vector<Index> rest;
  for (size_t i = 0; i < indices.size(); ++i) {
    if (means[i].defined()) {
      context.memory.attempt(
          [&] { assign_sparse(context.inventory.parameter(indices[i])->grad(), means[i]); });
    } else {
      rest.push_back(indices[i]);
    }
  }
  return rest;
}

// A bucket that is used once. It sums leftovers, then adds them to `.grad` or puts them there.
class Parcel {
 public:
  Parcel(const BucketPlan& plan, kernels::Mode mode, const Bucket::Context& context)
      : plan_(plan),
        mode_(mode),
        context_(context),
        memory_(allocate()),
        scaling_(context.scaling(memory_.scalar_type(), memory_.device())) {
    std::vector<at::Tensor> densified;
    densified.reserve(plan.members.size());
    std::vector<kernels::Piece> pieces;
    append_padding(plan, pieces);
    for (const Member& member : plan.members) {
      const Slot& slot = slot_of(member);
      const at::Tensor* source = &slot.leftover();
      Streams::use(*source);
      if (source->defined() && source->layout() != at::kStrided) {
        source = &densified.emplace_back(source->to_dense());
      }
      pieces.push_back(piece(member, source->defined() ? source : nullptr));
    }
    context.probe.pack(pieces, memory_, scaling_.before, [&](size_t number) {
      return source_at(plan, pieces[number], context.inventory);
    });
  }

  void launch() { flight_ = context_.transport.sum(memory_, {scaling_.during, {}}); }

  int64_t bytes() const { return static_cast<int64_t>(memory_.nbytes()); }

  void deliver() {
    flight_->wait();
    context_.memory.attempt([&] { unpack(); });
  }

 private:
  void unpack() {
    std::vector<kernels::Piece> pieces;
    for (const Member& member : plan_.members) {
      Slot& slot = slot_of(member);
      at::Tensor& gradient = slot.grad();
      if (!Slot::can_receive(gradient)) gradient = slot.new_gradient();
      slot.residual.reset();
      pieces.push_back(piece(member, &gradient));
    }
    kernels::move(mode_, pieces, memory_, scaling_.after);
  }

  Slot& slot_of(const Member& member) const { return *context_.inventory.parameter(member.index); }

  kernels::Piece piece(const Member& member, const at::Tensor* tensor) const {
    return {tensor, member.offset, member.numel,
            context_.inventory.roster().parameters[member.index].order};
  }

  at::Tensor allocate() const {
    const Slot& first = slot_of(plan_.members.front());
    auto type = static_cast<at::ScalarType>(first.descriptor.wire_type);
    // A residual is only part of a gradient, and may be beyond fp16 where the whole is not.
    if (mode_ == kernels::Mode::add && type == at::kHalf) type = at::kFloat;
    context_.streams.join(first.tensor.device());
    return context_.transport.allocate(plan_.numel, type, first.tensor.device());
  }

  const BucketPlan& plan_;
  kernels::Mode mode_;
  const Bucket::Context& context_;
  at::Tensor memory_;
  Scaling scaling_;
  std::unique_ptr<Work> flight_;
};

// Returns the bytes sent. Two parcels are under way at most, which bounds the extra memory.
int64_t settle_dense(const std::vector<Index>& indices, kernels::Mode mode,
                     const Bucket::Context& context) {
  if (indices.empty()) return 0;
  // Nothing is left to overlap with, so small buckets would only add latency. After a loss, all
  // gradients go this way on a new transport, and a CPU's time goes on each parcel's page faults.
  constexpr int64_t kSmallestCap = 4 << 20;
  const bool is_small =
      context.originals && context.inventory.parameter(indices[0])->tensor.is_cpu();
  const Caps caps{std::max(kSmallestCap, is_small ? 0 : std::ranges::max(context.options.caps))};
  const Plan plan = make_plan(context.inventory.roster().parameters, indices, {}, caps);
  int64_t bytes = 0;
  std::deque<Parcel> parcels;
  for (const BucketPlan& bucket : plan.buckets) {
    std::optional<Parcel> parcel;
    context.memory.attempt([&] { parcel.emplace(bucket, mode, context); });
    if (!context.memory.agree(context.transport.channel())) break;
    parcels.emplace_back(std::move(*parcel)).launch();
    bytes += parcels.back().bytes();
    if (parcels.size() < 2) continue;
    parcels.front().deliver();
    parcels.pop_front();
  }
  if (!parcels.empty()) parcels.front().deliver();
  return bytes;
}

}  // namespace

void settle(const Section& section, const Bucket::Context& context, Counts& counts) {
  if (!section.any(Mark::dense) && !section.any(Mark::sparse)) return;
  const autograd::Marker marker("bucketred::settle");
  std::vector<Index> residuals, whole, sparse;
  for (Index index = 0; index < context.inventory.roster().parameters.size(); ++index) {
    const bool is_dense = section.has(Mark::dense, index);
    if (!is_dense && !section.has(Mark::sparse, index)) continue;
    (section.has(Mark::packed, index) ? residuals : is_dense ? whole : sparse).push_back(index);
  }
  if (!sparse.empty()) {
    for (Index index : settle_sparse(sparse, context, counts)) whole.push_back(index);
  }
  const int64_t resent = settle_dense(residuals, kernels::Mode::add, context);
  counts.bytes_resent += resent;
  counts.bytes_sent += resent + settle_dense(whole, kernels::Mode::unpack, context);
}

}  // namespace bucketred
