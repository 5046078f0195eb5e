// Reduces what the buckets did not: residuals, gradients outside the plan, and sparse gradients.
#include "autograd/marker.h"
#include "reducer/sparse.h"
#include "replicate/replicate_engine.h"

namespace bucketred {
namespace {

using Mark = Section::Mark;

// Parameters whose gradient is sparse on every rank that has one. Returns those that have no sparse
// sum after all.
std::vector<Index> settle_sparse(const std::vector<Index>& indices, const EngineContext& context) {
  std::vector<SparseInput> inputs;
  for (Index index : indices) {
    const Slot& slot = *context.slot_table.parameter(index);
    context.streams.join(slot.tensor.device());
    context.memory.attempt([&] { context.nonfinite.inspect_sparse(slot); });
    inputs.push_back({slot.grad(), slot.descriptor.shape, slot.exact_type(), slot.tensor.device()});
  }
  const std::vector<at::Tensor> means =
      sum_sparse(inputs, 1.0 / context.divisor(), context.transport, context.memory,
                 context.counts.bytes_sent);
  std::vector<Index> rest;
  for (size_t i = 0; i < indices.size(); ++i) {
    if (means[i].defined()) {
      context.memory.attempt(
          [&] { assign_sparse(context.slot_table.parameter(indices[i])->grad(), means[i]); });
    } else {
      rest.push_back(indices[i]);
    }
  }
  return rest;
}

void add_gradient(Packer& packer, const at::Tensor& gradient, const Member& member,
                  const SlotTable& slot_table) {
  packer.add(gradient, {member.offset, member.numel},
             slot_table.roster().parameters[member.index].order,
             slot_table.parameter(member.index));
}

// Returns a packer with a new buffer, which is full, and nothing listed.
Packer pack_leftovers(const BucketPlan& plan, kernels::Mode mode, const EngineContext& context) {
  const SlotTable& slot_table = context.slot_table;
  const Slot& first = *slot_table.parameter(plan.members.front().index);
  const c10::Device device = first.tensor.device();
  auto type = static_cast<at::ScalarType>(first.descriptor.wire_type);
  // A residual is only part of a gradient, and may be beyond fp16 where the whole is not.
  if (mode == kernels::Mode::add && type == at::kHalf) type = at::kFloat;
  context.streams.join(device);
  Packer packer(context.transport.allocate(plan.numel, type, device), context.scaling(type, device),
                context.nonfinite.flag_sink());
  packer.add_padding(plan);
  for (const Member& member : plan.members) {
    add_gradient(packer, slot_table.parameter(member.index)->leftover(), member, slot_table);
  }
  packer.pack();
  packer.clear();
  return packer;
}

void unpack_means(Packer packer, const BucketPlan& plan, kernels::Mode mode,
                  const SlotTable& slot_table) {
  for (const Member& member : plan.members) {
    Slot& slot = *slot_table.parameter(member.index);
    if (!Slot::can_receive(slot.grad())) slot.grad() = slot.new_gradient();
    slot.residual.reset();
    add_gradient(packer, slot.grad(), member, slot_table);
  }
  packer.unpack(mode);
}

// Averages leftovers, and adds them to `.grad` or puts them there. Returns the bytes sent. Two
// buckets are in flight at most, which bounds the extra memory.
int64_t settle_dense(const std::vector<Index>& indices, kernels::Mode mode,
                     const EngineContext& context) {
  if (indices.empty()) return 0;
  // Nothing is left to overlap with, so small buckets would only add latency. After a loss, all
  // gradients go this way on a new transport, and a CPU's time goes on each bucket's page faults.
  constexpr int64_t kSmallestCap = 4 << 20;
  const bool is_small =
      context.originals && context.slot_table.parameter(indices[0])->tensor.is_cpu();
  const Caps caps{std::max(kSmallestCap, is_small ? 0 : std::ranges::max(context.options.caps))};
  const Plan plan = make_plan(context.slot_table.roster().parameters, indices, {}, caps);
  int64_t bytes = 0;
  Work in_flight;
  for (const BucketPlan& bucket : plan.buckets) {
    std::optional<Packer> packer;
    context.memory.attempt([&] { packer = pack_leftovers(bucket, mode, context); });
    if (!context.memory.agree(context.transport.channel())) break;
    bytes += static_cast<int64_t>(packer->buffer().nbytes());
    Work next = packer->all_reduce(context.transport).then([&, packer] {
      context.memory.attempt([&] { unpack_means(*packer, bucket, mode, context.slot_table); });
    });
    std::exchange(in_flight, std::move(next)).wait();
  }
  in_flight.wait();
  return bytes;
}

}  // namespace

// `.grad` of a parameter marked `packed` must hold the mean of what was packed. Collective, and
// without a comm hook free if the section asks for nothing.
void ReplicateEngine::reduce_leftovers(const Section& section) {
  if (slot_table_.route().hooked) {  // All gradients are leftovers. See [Note: comm hooks].
    hook_buckets_.pack(section);
    count_buckets();
    context_.after_round = [this] { hook_buckets_.run(comm_hook_); };
    return;
  }
  if (!section.any(Mark::dense) && !section.any(Mark::sparse)) return;
  const autograd::Marker marker("bucketred::settle");
  std::vector<Index> residuals, whole, sparse;
  for (Index index = 0; index < size(); ++index) {
    const bool is_dense = section.has(Mark::dense, index);
    if (!is_dense && !section.has(Mark::sparse, index)) continue;
    (section.has(Mark::packed, index) ? residuals : is_dense ? whole : sparse).push_back(index);
  }
  if (!sparse.empty()) {
    for (Index index : settle_sparse(sparse, context_)) whole.push_back(index);
  }
  const int64_t resent = settle_dense(residuals, kernels::Mode::add, context_);
  context_.counts.bytes_resent += resent;
  context_.counts.bytes_sent += resent + settle_dense(whole, kernels::Mode::unpack, context_);
}

}  // namespace bucketred
