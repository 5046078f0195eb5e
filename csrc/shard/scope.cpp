#include "shard/scope.h"

#include <ATen/record_function.h>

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

void Scope::enter(CallPtr call) {
  call_ = std::move(call);
  open(call_->outer.get());
}

void Scope::resume(CallPtr call) {
  call_ = std::move(call);
  open(nullptr);
}

void Scope::open(const ModuleCall* until) {
  call_log.note(call_);
  is_logged_ = true;
  Interpreter& python = *Interpreter::instance;
  python.with_gil([&] {
    for (const ModuleCall* call = call_.get(); call != until; call = call->outer.get()) {
      for (const WeakTensor& weak : call->tensors) {
        // One that is inside `gathered()` is ordinary. One without values raises if it is read.
        at::Tensor tensor(weak.lock());
        const auto storage = sharded_storage(tensor);
        if (storage && storage->has_values()) members_.push_back({std::move(tensor)});
      }
    }
    if (members_.empty()) return;
    refuse_capture_of(members_.front().tensor);
    python.without_gil([&] {
      for (const Member& member : members_) pins_.emplace_back(member.tensor);
    });
    for (Member& member : members_) {
      member.sharded_class = python.make_ordinary(member.tensor);
      if (!member.sharded_class.has_value()) continue;
      const c10::impl::ExcludeDispatchKeyGuard unseen_by_modes(c10::python_ks);
      member.data = member.tensor.variable_data();
      member.writes = count_writes(member.tensor);
      member.known_changes = sharded_storage(member.tensor)->count_known_changes();
    }
  });
}

// Returns one that was changed. A compiled kernel writes with no operation that could be refused.
at::Tensor Scope::restore_members() {
  Interpreter& python = *Interpreter::instance;
  at::Tensor changed;
  for (const auto& [tensor, data, its_class, writes, known_changes] : std::exchange(members_, {})) {
    if (!data.defined()) continue;
    if (!is_same_view(tensor, data)) {
      if (python.restore(tensor, data)) changed = tensor;
      continue;
    }
    if (tensor.key_set().has(c10::DispatchKey::Python)) continue;  // `gathered()` has had it.
    python.make_sharded(tensor, its_class);
    if (count_writes(tensor) == writes) continue;
    const auto storage = sharded_storage(tensor);
    const auto& cache = storage->unshard_cache;
    if (storage->count_known_changes() != known_changes || (cache && cache->is_writing())) continue;
    changed = tensor;
    if (cache) python.without_gil([&] { cache->forget(); });
  }
  return changed;
}

void Scope::release_views() {
  c10::SmallVector<at::Tensor, 2> held;
  for (const WeakTensor& weak : std::exchange(views_, {})) {
    const at::Tensor view(weak.lock());
    if (sharded_storage(view) && autograd::is_held_by_python(view)) held.push_back(view);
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
    const at::Tensor changed = restore_members();
    release_views();
    if (changed.defined()) python.refuse_write(changed, "a write in its module, as to its .data,");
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

void Scope::refresh_all() {
  for (Scope* scope = innermost_; scope; scope = scope->outer_) {
    for (Pin& pin : scope->pins_) pin.refresh();
  }
}

void Scope::add_view(const at::Tensor& view, bool is_of_sharded_class) {
  if (innermost_ && innermost_->kind_ == Kind::torch_node) return;
  if (innermost_ && !is_of_sharded_class && Pin::is_pinned(view)) {
    innermost_->views_.emplace_back(view.getIntrusivePtr());
  } else {
    Interpreter::instance->give_view_its_class(view);
  }
}

}  // namespace bucketred
