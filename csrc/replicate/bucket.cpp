#include "replicate/bucket.h"

#include <unordered_set>

#include "autograd/compat.h"
#include "autograd/marker.h"

namespace bucketred {
namespace {

// Whether nobody would notice if the gradient moved to other memory. A storage that cannot be
// resized belongs to someone else, such as NumPy, unless it is a bucket view.
bool owns_its_memory(const Slot& slot, const at::Tensor& gradient) {
  const c10::Storage& storage = gradient.storage();
  if (gradient.is_view()) return false;
  if (!storage.resizable() && !BucketView::is_view_storage(storage)) return false;
  return slot.made_by_autograd || autograd::count_references(storage) == 1;
}

std::unordered_set<const c10::StorageImpl*> storages_of_gradients(const SlotTable& slot_table) {
  std::unordered_set<const c10::StorageImpl*> storages{nullptr};
  for (const auto& slot : slot_table.slots()) {
    if (!slot->is_parameter()) continue;
    for (const at::Tensor* gradient : {&slot->grad(), &slot->taken}) {
      if (!gradient->defined() || !kernels::is_plain(*gradient)) continue;
      storages.insert(gradient->storage().unsafeGetStorageImpl());
    }
  }
  return storages;
}

}  // namespace

Bucket::Bucket(BucketPlan plan, int number, const EngineContext& context)
    : plan_(std::move(plan)),
      number_(number),
      context_(context),
      type_(static_cast<at::ScalarType>(slot_of(0)->descriptor.wire_type)),
      device_(slot_of(0)->tensor.device()),
      is_offered_(plan_.members.size()),
      is_absent_(plan_.members.size()) {
  for (const Member& member : plan_.members) {
    orders_.emplace_back(
        at::IntArrayRef(context.slot_table.roster().parameters[member.index].order));
  }
}

void Bucket::add_to(Packer& packer, size_t member, const at::Tensor& tensor) const {
  const Extent place{plan_.members[member].offset, plan_.members[member].numel};
  packer.add(tensor, place, orders_[member], slot_of(member));
}

bool Bucket::fits_view(size_t member, const at::Tensor& like) const {
  return like.scalar_type() == type_ && like.device() == device_ && kernels::is_plain(like) &&
         kernels::is_dense_in(like, orders_[member]);
}

// Whether the view can be the `.grad` of a member that has no gradient on this rank.
bool Bucket::can_give_view(size_t member) const {
  const Slot& slot = *slot_of(member);
  return fits_view(member, slot.tensor) && slot.gradient_type() == type_ &&
         !slot.user_keeps_gradients();
}

bool Bucket::can_move_in(size_t member) const {
  const Slot* slot = slot_of(member);
  return slot && slot->taken.defined() && !slot->is_in_bucket && !slot->user_keeps_gradients() &&
         fits_view(member, slot->taken) && owns_its_memory(*slot, slot->taken);
}

// A gradient that is still in its `.grad` accumulates in place, as in plain PyTorch.
bool Bucket::is_accumulating(size_t member) const {
  const Slot* slot = slot_of(member);
  return slot && slot->can_pack() && views_[member].holds(slot->grad()) &&
         fits_view(member, slot->grad());
}

bool Bucket::note_kept_gradients() {
  std::unordered_set<const c10::StorageImpl*> gradients;
  bool any = false;
  for (size_t member = 0; member < views_.size(); ++member) {
    constexpr size_t kAhead = 6;
    if (member + 2 * kAhead < views_.size()) {
      views_[member + 2 * kAhead].prefetch_tensor();
      views_[member + kAhead].prefetch_references();
    }
    BucketView& view = views_[member];
    if (!view.is_in_use()) continue;
    if (is_accumulating(member)) {
      view.is_local = true;
      continue;
    }
    // gradient_as_bucket_view lets a kept gradient be overwritten, unless it is in some `.grad`.
    if (!context_.options.protect_kept_gradients && !view.is_local) {
      if (gradients.empty()) gradients = storages_of_gradients(context_.slot_table);
      if (!gradients.contains(view.storage().unsafeGetStorageImpl())) continue;
    }
    if (Slot* slot = slot_of(member)) slot->note_kept(view.storage());
    any = true;
  }
  return any;
}

void Bucket::release() {
  views_.clear();
  memory_.reset();
  input_.reset();
}

at::Tensor Bucket::new_memory() const {
  Packer packer(context_.transport.allocate(plan_.numel, type_, device_));
  packer.add_padding(plan_);
  packer.pack();
  return packer.buffer();
}

void Bucket::allocate() {
  views_.clear();
  memory_.reset();
  const bool is_exact = context_.transport.has_fused_sum(device_) && scaling().before == 1;
  if (context_.originals && is_exact && !input_.defined()) input_ = new_memory();
  at::Tensor memory = new_memory();
  for (const Member& member : plan_.members) views_.emplace_back(memory, member);
  memory_ = std::move(memory);
}

// A hook, or accumulation under create_graph, may have put another tensor in `.grad` since the
// bucket began to fill, and kept the old one. The bucket then moves to fresh memory. The gradients
// that it has taken stay where they are, and get a copy of the mean.
void Bucket::move_if_gradients_replaced() {
  bool any = false;
  for (size_t member : waiting_) {
    BucketView& view = views_[member];
    if (!view.is_local || is_accumulating(member) || !view.is_in_use()) continue;
    if (Slot* slot = slot_of(member)) slot->note_kept(view.storage());
    any = true;
  }
  if (!any) return;
  const at::Tensor packed = memory_;
  allocate();
  Streams::use(packed);
  Streams::use(memory_);
  memory_.copy_(packed);
  for (size_t member = 0; member < plan_.members.size(); ++member) {
    if (Slot* slot = slot_of(member)) slot->is_in_bucket = false;
  }
}

void Bucket::accumulate_in_view(size_t member) {
  Slot& slot = *slot_of(member);
  at::Tensor& gradient = slot.grad();
  if (state_ != State::empty || slot.user_keeps_gradients() || !slot.can_pack()) return;
  if (has_memory() && views_[member].holds(gradient)) return;
  if (!fits_view(member, gradient) || !owns_its_memory(slot, gradient)) return;
  context_.streams.join(device_);
  if (!has_memory()) allocate();
  BucketView& view = views_[member];
  if (view.is_in_use()) return;
  Packer packer(memory_);
  add_to(packer, member, gradient);
  packer.pack();
  view.move_in(gradient);
  view.is_local = true;
}

void Bucket::prefetch_after(size_t arrived) const {
  const size_t next = arrived + 2, later = arrived + 4;
  if (later >= plan_.members.size()) return;
  prefetch(&plan_.members[later] + 2);
  if (const Slot* slot = slot_of(later)) slot->prefetch();
  if (const Slot* slot = slot_of(next); slot && slot->grad_hook) {
    slot->prefetch_tensor();
    slot->grad_hook->prefetch_hook();
  }
  if (!has_memory()) return;
  prefetch(&views_[later], sizeof(BucketView));
  prefetch(&orders_[later], sizeof(c10::DimVector));
  views_[next].prefetch_tensor();
  views_[next].prefetch_memory();
  views_[arrived].prefetch_references();
}

void Bucket::offer(size_t member) {
  if (is_offered_[member]) return;
  is_offered_[member] = true;
  waiting_.push_back(member);
  waiting_numel_ += plan_.members[member].numel;
  // A device needs much work to hide a launch. A core must not wait until they have left its cache.
  const int64_t bytes = waiting_numel_ * static_cast<int64_t>(c10::elementSize(type_));
  if (device_.is_cpu() ? bytes >= 16 << 10 || waiting_.size() >= 8 : bytes >= 4 << 20) {
    pack_offered();
  }
}

void Bucket::pack() {
  for (size_t member = 0; member < plan_.members.size(); ++member) {
    if (!is_offered_[member]) waiting_.push_back(member);
    is_offered_[member] = true;
  }
  pack_offered();
  state_ = State::packed;
}

void Bucket::pack_offered() {
  const autograd::Marker marker("bucketred::pack bucket", number_);
  context_.streams.join(device_);
  if (state_ == State::empty && (!has_memory() || note_kept_gradients())) allocate();
  if (state_ == State::filling) move_if_gradients_replaced();
  state_ = State::filling;
  const Scaling scales = scaling();
  const bool may_skip_zeros = context_.transport.has_fused_sum(device_);
  Packer packer(input_.defined() ? input_ : memory_, scales, context_.nonfinite.flag_sink());
  for (size_t member : waiting_) {
    Slot* slot = slot_of(member);
    const bool has_gradient = slot && slot->can_pack();
    views_[member].is_local = false;
    is_absent_[member] = !has_gradient && may_skip_zeros;
    if (has_gradient) {
      slot->take();
      slot->is_in_bucket = views_[member].holds(slot->taken) && fits_view(member, slot->taken);
      const bool is_in_place = slot->is_in_bucket && !input_.defined();
      if (!is_in_place || scales.before != 1 || context_.nonfinite.is_on()) {
        add_to(packer, member, slot->taken);
      }
    } else if (!may_skip_zeros) {
      add_to(packer, member, {});
    }
  }
  const std::vector<size_t> uncopied =
      context_.originals ? copy_originals() : std::vector<size_t>();
  packer.pack();

  for (size_t member : uncopied) keep_original(member);
  for (size_t member : waiting_) {
    if (!can_move_in(member)) continue;
    views_[member].move_in(slot_of(member)->taken);
    slot_of(member)->is_in_bucket = true;
  }
  waiting_.clear();
  waiting_numel_ = 0;
}

// Copies the waiting gradients whose values will be neither in `input_` nor in their old memory.
// Returns the other members.
std::vector<size_t> Bucket::copy_originals() {
  std::vector<size_t> others;
  for (size_t member : waiting_) {
    Slot* slot = slot_of(member);
    if (!slot || !slot->taken.defined()) continue;
    const bool is_kept = input_.defined() ? fits_view(member, slot->taken) : can_move_in(member);
    is_kept ? others.push_back(member) : context_.originals->copy(*slot, slot->taken);
  }
  return others;
}

void Bucket::keep_original(size_t member) {
  Slot& slot = *slot_of(member);
  const bool moves = can_move_in(member);
  at::Tensor old = moves && !input_.defined() ? slot.taken.tensor_data() : at::Tensor();
  if (moves) views_[member].move_in(slot.taken);
  slot.is_in_bucket |= moves;
  if (input_.defined()) {
    context_.originals->find_in(slot, input_, memory_, plan_.members[member]);
  } else {
    moves ? context_.originals->keep(slot, std::move(old)) : context_.originals->share(slot);
  }
}

void Bucket::end_round() {
  state_ = State::empty;
  is_offered_.assign(is_offered_.size(), false);
  waiting_.clear();
  waiting_numel_ = 0;
}

void Bucket::launch() {
  const autograd::Marker marker("bucketred::launch bucket", number_);
  context_.streams.join(device_);
  std::vector<Extent> zeros;  // With the padding after each, so that adjacent ones make one extent.
  const std::vector<Member>& members = plan_.members;
  for (size_t member = 0; member < members.size(); ++member) {
    if (!is_absent_[member]) continue;
    if (member == 0 || !is_absent_[member - 1]) zeros.push_back({members[member].offset, 0});
    const int64_t end = member + 1 < members.size() ? members[member + 1].offset : plan_.numel;
    zeros.back().numel = end - zeros.back().offset;
  }
  work_ = context_.transport.all_reduce(memory_, {scaling().during, std::move(zeros), input_});
  state_ = State::in_flight;
}

void Bucket::wait() {
  if (state_ != State::in_flight) return;
  const autograd::Marker marker("bucketred::wait for bucket", number_);
  state_ = State::summed;
  work_.wait();
  Streams::use(memory_);
}

// ATen's operations, which replace the kernels where there are none, make temporaries.
bool Bucket::allocates_to_hand_back() const {
  const bool is_fused = kernels::is_fused(device_);
  if (!is_fused && scaling().after != 1) return true;
  for (size_t member = 0; member < plan_.members.size(); ++member) {
    const Slot* slot = slot_of(member);
    if (!slot || slot->is_in_bucket) continue;
    const bool has_own = slot->taken.defined();
    if (has_own ? !is_fused || !kernels::is_plain(slot->taken) : !can_give_view(member))
      return true;
  }
  return false;
}

void Bucket::hand_back(const Section& section) {
  const Scaling scales = scaling();
  Packer packer(memory_, scales);
  for (size_t member = 0; member < plan_.members.size(); ++member) {
    Slot* slot = slot_of(member);
    if (!slot || !section.has(Section::Mark::packed, plan_.members[member].index)) continue;
    at::Tensor mean = std::move(slot->taken);
    if (!mean.defined()) {
      slot->is_in_bucket = can_give_view(member);
      mean = slot->is_in_bucket ? views_[member].tensor_like(slot->tensor) : slot->new_gradient();
    }
    slot->give_back(std::move(mean));
    if (scales.after != 1 || !slot->is_in_bucket) add_to(packer, member, slot->grad());
  }
  packer.unpack();
}

}  // namespace bucketred
