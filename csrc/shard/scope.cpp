#include "shard/scope.h"

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <deque>
#include <map>

#include "autograd/compat.h"
#include "shard/interpreter.h"

namespace bucketred {
namespace {

using CallPtr = std::shared_ptr<const ModuleCall>;

// Which call each thread was in, from each node number on. Nothing tells when a node dies, so the
// oldest entries go. A node without one still gathers by its operations. Any thread may use it.
class CallLog {
 public:
  void note(CallPtr call) {
    constexpr size_t kMost = 1 << 18;
    const Key key{at::RecordFunction::currentThreadId(), autograd::next_node_number()};
    const std::lock_guard lock(mutex_);
    if (calls_.insert_or_assign(key, std::move(call)).second) order_.push_back(key);
    drop_beyond(kMost);
  }

  CallPtr find(uint64_t thread, uint64_t number) {
    const std::lock_guard lock(mutex_);
    auto found = calls_.upper_bound({thread, number});
    return found != calls_.begin() && (--found)->first.first == thread ? found->second : nullptr;
  }

  void trim() {
    const std::lock_guard lock(mutex_);
    most_in_step_ = std::max(most_in_step_, order_.size() - std::min(order_.size(), trimmed_));
    drop_beyond(4 * most_in_step_);
    trimmed_ = order_.size();
  }

 private:
  using Key = std::pair<uint64_t, uint64_t>;

  void drop_beyond(size_t most) {
    for (; order_.size() > most; order_.pop_front()) calls_.erase(order_.front());
  }

  std::mutex mutex_;
  std::map<Key, CallPtr> calls_;
  std::deque<Key> order_;
  size_t trimmed_ = 0, most_in_step_ = 64;
};

// Never destroyed: engine threads outlive static destructors.
CallLog& call_log = *new CallLog;

bool has_unit(const ModuleCall* call, const ModuleUnits::value_type& unit) {
  return call && (std::ranges::count(call->units, unit) || has_unit(call->outer.get(), unit));
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.has_storage() && a.is_alias_of(b) && a.dtype() == b.dtype() && a.sizes() == b.sizes() &&
         a.strides() == b.strides() && a.storage_offset() == b.storage_offset();
}

uint32_t count_writes(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

}  // namespace

CallPtr call_of_node(uint64_t thread, uint64_t number) { return call_log.find(thread, number); }

void Scope::trim_log() { call_log.trim(); }

CallPtr Scope::current_call() { return innermost_ ? innermost_->call_ : nullptr; }

void Scope::enter(const ModuleUnits& units) {
  ModuleUnits added;
  for (const auto& unit : units) {
    if (!has_unit(call_.get(), unit)) added.push_back(unit);
  }
  if (added.empty()) return;
  call_ = std::make_shared<ModuleCall>(call_, std::move(added));
  open(call_->units);
}

void Scope::resume(CallPtr call) {
  if (!call) return;
  call_ = std::move(call);
  ModuleUnits units;
  for (const ModuleCall* each = call_.get(); each; each = each->outer.get()) {
    units.insert(units.begin(), each->units.begin(), each->units.end());
  }
  open(units);
}

void Scope::open(const ModuleUnits& units) {
  // A checkpoint's second forward begins without gradients, and then turns them on.
  is_logged_ = c10::GradMode::is_enabled() || kind_ == Kind::custom_node;
  if (is_logged_) call_log.note(call_);
  Interpreter& python = *Interpreter::instance;
  python.with_gil([&] {
    // One that is inside `gathered()` is ordinary. One without values raises if it is read.
    const auto add = [&](const WeakTensor& weak) {
      const at::Tensor tensor(weak.lock());
      const auto storage = sharded_storage(tensor);
      const bool has_values = storage && (!storage->is_uninitialized || storage->origin.defined());
      if (has_values) members_.push_back({tensor});
      return has_values ? storage : nullptr;
    };
    for (const auto& unit : units) {
      for (const WeakTensor& tensor : unit->tensors) {
        if (const auto storage = add(tensor)) add(storage->stand_in);
      }
    }
    if (members_.empty()) return;
    if (!members_.front().tensor.is_cpu() && !autograd::Task::current()) {
      python.refuse_if_capturing(members_.front().tensor);
    }
    python.without_gil([&] {
      pins_.reserve(members_.size());
      for (const Member& member : members_) pins_.emplace_back(member.tensor);
    });
    for (Member& member : members_) {
      member.sharded_class = python.make_ordinary(member.tensor);
      if (!member.sharded_class.has_value()) continue;
      const c10::impl::ExcludeDispatchKeyGuard unseen_by_modes(c10::python_ks);
      member.data = member.tensor.variable_data();
      member.version = count_writes(member.tensor);
    }
  });
}

// Returns one that was changed. A compiled kernel writes with no operation that could be refused.
std::optional<Scope::Member> Scope::restore_members() {
  Interpreter& python = *Interpreter::instance;
  std::optional<Member> changed;
  for (const Member& member : std::exchange(members_, {})) {
    if (!member.data.defined()) continue;
    if (!is_same_view(member.tensor, member.data)) {
      if (python.restore(member.tensor, member.data)) changed = Member{member.tensor};
      continue;
    }
    python.make_sharded(member.tensor, member.sharded_class);
    if (kind_ != Kind::compiled_forward || count_writes(member.tensor) == member.version) continue;
    changed = Member{member.tensor};
    if (const auto cache = sharded_storage(member.tensor)->unshard_cache) {
      python.without_gil([&] { cache->forget(); });
    }
  }
  return changed;
}

void Scope::release_views() {
  std::vector<at::Tensor> held;
  for (const WeakTensor& weak : std::exchange(views_, {})) {
    const at::Tensor view(weak.lock());
    if (!sharded_storage(view) || !autograd::is_held_by_python(view)) continue;
    if (at::Tensor memory = Pin::memory_shared_with_numpy(view); memory.defined()) {
      autograd::keep_alive_with(view, std::move(memory));
    }
    held.push_back(view);
  }
  pins_.clear();
  for (const at::Tensor& view : held) {
    if (outer_ && Pin::is_pinned(view)) {
      outer_->views_.emplace_back(view.getIntrusivePtr());
    } else {
      Interpreter::instance->give_view_its_class(view);
    }
  }
}

void Scope::close() {
  if (members_.empty() && views_.empty()) return;
  Interpreter& python = *Interpreter::instance;
  python.with_gil([&] {
    const std::optional<Member> changed = restore_members();
    release_views();
    if (changed) python.refuse_write(changed->tensor, "a write in its module, as to its .data,");
  });
}

Scope::~Scope() {
  try {
    close();
  } catch (const std::exception&) {
    // Another error is on its way.
  }
  innermost_ = outer_;
  if (is_logged_) call_log.note(current_call());
}

void Scope::keep(const at::Tensor& sharded) {
  if (!innermost_ || !sharded_storage(sharded)) return;
  if (!sharded.is_cpu() && !Pin::is_pinned(sharded) && !autograd::Task::current()) {
    Interpreter::instance->refuse_if_capturing(sharded);
  }
  innermost_->pins_.push_back(Pin(sharded));
}

void Scope::add_view(const at::Tensor& view) {
  if (innermost_ && innermost_->kind_ == Kind::torch_node) return;
  if (innermost_ && Pin::is_pinned(view)) {
    innermost_->views_.emplace_back(view.getIntrusivePtr());
  } else {
    Interpreter::instance->give_view_its_class(view);
  }
}

}  // namespace bucketred
