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
    const uint64_t number = autograd::next_node_number();
    const std::lock_guard lock(mutex_);
    std::deque<Entry>& entries = by_thread_[at::RecordFunction::currentThreadId()];
    if (!entries.empty() && entries.back().number == number) entries.pop_back();
    entries.push_back({number, step_, std::move(call)});
    if (entries.size() > kMost) entries.pop_front();
    has_news_ = true;
  }

  CallPtr find(uint64_t thread, uint64_t number) {
    const std::lock_guard lock(mutex_);
    const auto found = by_thread_.find(thread);
    if (found == by_thread_.end()) return nullptr;
    const auto next = std::ranges::upper_bound(found->second, number, {}, &Entry::number);
    return next == found->second.begin() ? nullptr : std::prev(next)->call;
  }

  void end_step() {
    constexpr uint64_t kSteps = 8;
    const std::lock_guard lock(mutex_);
    if (!std::exchange(has_news_, false)) return;
    ++step_;
    for (auto& [thread, entries] : by_thread_) {
      while (!entries.empty() && entries.front().step + kSteps < step_) entries.pop_front();
    }
    std::erase_if(by_thread_, [](const auto& each) { return each.second.empty(); });
  }

 private:
  struct Entry {
    uint64_t number, step;
    CallPtr call;
  };

  std::mutex mutex_;
  std::map<uint64_t, std::deque<Entry>> by_thread_;
  uint64_t step_ = 0;
  bool has_news_ = false;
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

void Scope::trim_log() { call_log.end_step(); }

CallPtr Scope::current_call() { return innermost_ ? innermost_->call_ : nullptr; }

void Scope::enter(const ModuleUnits& units, CallPtr& last) {
  if (!last || last->outer != call_) {
    ModuleUnits added;
    for (const auto& unit : units) {
      if (!has_unit(call_.get(), unit)) added.push_back(unit);
    }
    last = std::make_shared<ModuleCall>(call_, std::move(added));
  }
  if (last->units.empty()) return;
  call_ = last;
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
  c10::SmallVector<at::Tensor, 2> held;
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
