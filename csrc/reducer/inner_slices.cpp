#include "reducer/inner_slices.h"

#include <list>
#include <unordered_set>

#include "comm/packer.h"
#include "reducer/buffer_pool.h"
#include "reducer/values.h"

namespace bucketred {

void InnerSlices::list() {
  slots_.clear();
  listed_.clear();
  std::vector<c10::Device> devices;
  for (const NamedTensor& slice : context_.slot_table.callbacks()->list_slices()) {
    Slot& slot = slots_.try_emplace(slice.name, slice, nullptr).first->second;
    slot.inspect({});
    slot.number_device(devices);
    listed_[slice.name] = slot.descriptor;
  }
}

bool InnerSlices::refresh() {
  if (sets_.empty() || !context_.slot_table.callbacks()) return false;
  list();
  return is_sync_due_ || listed_ != synced_;
}

void InnerSlices::place(bool is_start) {
  if (!mesh_.can_connect()) return;
  list();
  std::vector<Descriptor> mine;
  for (const auto& [name, descriptor] : listed_) {
    const auto known = synced_.find(name);
    mine.push_back(descriptor);
    mine.back().fresh = is_start
                            ? context_.options.fresh.contains(name)
                            : known == synced_.end() || known->second.shape != descriptor.shape;
  }
  ControlChannel& channel = context_.transport.channel();
  sets_ = find_replica_sets(
      all_gather_bytes(channel, {"the search for replicas of FSDP's slices"}, encode(mine)));
  has_any_sets_ = !sets_.empty();
  is_sync_due_ = true;
  std::erase_if(sets_, [&](const ReplicaSet& set) { return !set.position_of(channel.rank()); });
}

Transport& InnerSlices::transport(const ReplicaSet& set) {
  return mesh_.transport(set.placement.reduced_over(), context_.options.shared_memory);
}

void InnerSlices::sync_values(std::span<const int> sources) {
  std::list<ValueSync> syncs;
  for (const ReplicaSet& set : sets_) {
    std::optional<int> source;
    for (int rank : sources) source = source ? source : set.position_of(rank);
    std::vector<ValueSync::Item> items;
    for (const RosterEntry& slice : set.slices) {
      if (!source && !(slice.fresh && is_sync_due_)) continue;
      items.push_back({&slots_.at(slice.name), &slice, source.value_or(0)});
    }
    Transport& axis = transport(set);
    context_.memory.attempt([&] { syncs.emplace_back(std::move(items), axis, context_.memory); });
  }
  if (has_any_sets_ && !context_.memory.agree(context_.transport.channel())) return;
  for (ValueSync& sync : syncs) {
    sync.launch();
    sync.finish();
  }
  synced_ = listed_;
  is_sync_due_ = false;
  slots_.clear();
}

// Python may redistribute a DTensor's gradient, which is a collective on the user's mesh, and its
// peers there may be in other sets. So all ranks ask by name, and before any collective of ours.
void InnerSlices::fetch_gradients() {
  std::vector<std::string> names;
  for (const ReplicaSet& set : sets_) {
    for (const RosterEntry& slice : set.slices) names.push_back(slice.name);
  }
  std::ranges::sort(names);
  const std::vector<at::Tensor> gradients = context_.slot_table.callbacks()->slice_gradients(names);
  for (size_t number = 0; number < gradients.size(); ++number) {
    const Slot& slot = slots_.at(names[number]);
    const at::Tensor& gradient = slot.grad() = gradients[number];
    TORCH_CHECK(!gradient.defined() || (gradient.sizes() == slot.tensor.sizes() &&
                                        gradient.device() == slot.tensor.device()),
                "The .grad of ", slot.name(), " has another shape or device than the slice.");
  }
}

// Returns the slices for which any replica has a gradient. Collective over the set.
std::vector<Index> InnerSlices::find_used(const ReplicaSet& set) {
  std::vector<uint64_t> has_gradient;
  for (const RosterEntry& slice : set.slices) {
    has_gradient.push_back(slots_.at(slice.name).grad().defined());
  }
  transport(set).channel().all_reduce_or({"a round of gradients of FSDP's slices"}, has_gradient);
  std::vector<Index> used;
  for (Index index = 0; index < has_gradient.size(); ++index) {
    if (has_gradient[index]) used.push_back(index);
  }
  return used;
}

// The mean is written in place. So a gradient is replaced if it is missing, sparse or expanded, or
// shares its memory with another.
void InnerSlices::make_gradients_writable(const ReplicaSet& set, const std::vector<Index>& used) {
  std::unordered_set<const void*> addresses;
  std::map<std::string, at::Tensor> replaced;
  for (Index index : used) {
    const Slot& slot = slots_.at(set.slices[index].name);
    const at::Tensor old = slot.grad();
    if (Slot::can_receive(old) && addresses.insert(old.const_data_ptr()).second) continue;
    replaced[slot.name()] = slot.grad() = slot.new_gradient().zero_();
    if (old.defined()) slot.grad().add_(old);
  }
  if (!replaced.empty()) context_.slot_table.callbacks()->set_slice_gradients(replaced);
}

// All memory is allocated before the first launch, and two buckets are in flight at most.
void InnerSlices::reduce() {
  if (!has_any_sets_) return;
  fetch_gradients();
  struct SetBuckets {
    Plan plan;
    BufferPool pool;
    std::vector<size_t> blocks;  // By bucket.
  };
  std::vector<SetBuckets> prepared(sets_.size());
  const auto first_slot = [&](const ReplicaSet& set, const BucketPlan& bucket) -> const Slot& {
    return slots_.at(set.slices[bucket.members.front().index].name);
  };
  for (size_t number = 0; number < sets_.size(); ++number) {
    const ReplicaSet& set = sets_[number];
    auto& [plan, pool, blocks] = prepared[number];
    std::vector<Index> used = find_used(set);
    context_.memory.attempt([&] { make_gradients_writable(set, used); });
    std::erase_if(used, [&](Index index) { return set.slices[index].numel() == 0; });
    plan = make_plan(set.slices, used, {}, {std::ranges::max(context_.options.caps)});
    for (const BucketPlan& bucket : plan.buckets) {
      const Slot& first = first_slot(set, bucket);
      blocks.push_back(
          pool.request(bucket.numel * first.descriptor.wire_bytes, first.tensor.device()));
    }
    context_.memory.attempt([&] { prepared[number].pool.allocate(transport(set)); });
  }
  if (!context_.memory.agree(context_.transport.channel())) return;

  for (size_t number = 0; number < sets_.size(); ++number) {
    const ReplicaSet& set = sets_[number];
    const auto& [plan, pool, blocks] = prepared[number];
    Transport& axis = transport(set);
    Work in_flight;
    for (size_t at = 0; at < blocks.size(); ++at) {
      const BucketPlan& bucket = plan.buckets[at];
      const Slot& first = first_slot(set, bucket);
      const auto type = static_cast<at::ScalarType>(first.descriptor.wire_type);
      Packer packer(pool.get(blocks[at], bucket.numel, type),
                    Scaling::of(axis.has_fused_sum(first.tensor.device()), /*is_cast=*/false, type,
                                *set.placement.divisor));
      for (const Member& member : bucket.members) {
        const RosterEntry& slice = set.slices[member.index];
        packer.add(slots_.at(slice.name).grad(), {member.offset, member.numel}, slice.order);
      }
      Packer padded = packer;  // Zeros can be packed, but not unpacked.
      padded.add_padding(bucket);
      padded.pack();
      Work next = packer.all_reduce(axis).then([packer] { packer.unpack(); });
      std::exchange(in_flight, std::move(next)).wait();
    }
    in_flight.wait();
  }
}

}  // namespace bucketred
