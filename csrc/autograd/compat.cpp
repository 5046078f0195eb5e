#include "autograd/compat.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <cstddef>
#include <mutex>

namespace bucketred::autograd {

using torch::autograd::AutogradMeta;
using torch::autograd::GraphTask;

namespace {

const AutogradMeta* meta_of(const at::Tensor& tensor) {
  return static_cast<const AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
}

// Only to compare: the node may be gone. Taking a reference would cost a cache miss and a fence.
// While an intrusive weak pointer lasts, no other node can have its address.
template <typename Weak>
Node* address_in(const Weak& weak) {
  if constexpr (requires { weak._unsafe_get_target(); }) {
    return weak._unsafe_get_target();
  } else {
    return weak.lock().get();
  }
}

// The engine has no hook for "the next node", but it reports each one to the profilers' observers.
// Their list has a lock of its own, and may change while other threads run.
struct NodeObserver {
  std::mutex mutex;
  std::vector<std::function<bool(const Task&)>> tests;
  at::CallbackHandle handle = 0;
};

// Never destroyed: engine threads outlive static destructors.
NodeObserver& observer = *new NodeObserver;

std::unique_ptr<at::ObserverContext> on_node_start(const at::RecordFunction&) {
  const std::optional<Task> task = Task::current();
  if (!task) return nullptr;
  const std::lock_guard lock(observer.mutex);
  const size_t passed = std::erase_if(observer.tests, [&](auto& test) { return test(*task); });
  if (passed > 0 && observer.tests.empty()) at::removeCallback(observer.handle);
  return nullptr;
}

std::unique_ptr<RunningNode> (*begin_node)(const NodeStart&) = nullptr;

struct ObservedNode : at::ObserverContext {
  std::unique_ptr<RunningNode> running;
  std::exception_ptr error;  // Torch swallows what an observer throws.
};

std::unique_ptr<at::ObserverContext> on_node_apply(const at::RecordFunction& node) {
  if (node.seqNr() < 0) return nullptr;
  // Only the names of the nodes that torch generates end in a digit, as AddmmBackward0 does.
  const std::string_view name = node.name();
  const bool is_torchs = !name.empty() && std::isdigit(static_cast<unsigned char>(name.back()));
  auto observed = std::make_unique<ObservedNode>();
  try {
    observed->running =
        begin_node({node.forwardThreadId(), static_cast<uint64_t>(node.seqNr()), is_torchs});
  } catch (...) {
    observed->error = std::current_exception();
  }
  return observed;
}

void on_node_applied(const at::RecordFunction&, at::ObserverContext* context) {
  auto* observed = static_cast<ObservedNode*>(context);
  if (!observed) return;
  try {
    if (const auto running = std::move(observed->running)) running->finish();
  } catch (...) {
    observed->error = std::current_exception();
  }
  if (!observed->error) return;
  if (const std::optional<Task> task = Task::current()) task->fail(observed->error);
}

// Torch 2.11 has no method that clears this private flag. An explicit instantiation may name it.
bool c10::StorageImpl::* access_flag();
template <bool c10::StorageImpl::* kFlag>
struct AccessFlag {
  friend bool c10::StorageImpl::* access_flag() { return kFlag; }
};
template struct AccessFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

}  // namespace

void around_nodes(std::unique_ptr<RunningNode> (*begin)(const NodeStart&)) {
  begin_node = begin;
  at::addGlobalCallback(at::RecordFunctionCallback(on_node_apply, on_node_applied)
                            .scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

std::optional<std::string> allow_data_access(c10::StorageImpl& storage) {
  auto message = std::move(storage.get_extra_meta().custom_data_ptr_error_msg_);
  storage.*access_flag() = false;
  [](auto& newer) {
    if constexpr (requires { newer.clear_data_ptr_access_error_msg_(); }) {
      newer.clear_data_ptr_access_error_msg_();
    }
  }(storage);
  return message;
}

bool is_held_by_python(const at::Tensor& tensor) {
  return python_object_of(tensor) &&
         !tensor.unsafeGetTensorImpl()->pyobj_slot()->has_unique_reference();
}

Node* current_node() { return torch::autograd::get_current_node().get(); }

uint64_t next_node_number() { return at::sequence_number::peek(); }
uint64_t number_of(const Node& node) { return node.sequence_nr(); }

bool is_only_reference(const at::Tensor& tensor) {
  const size_t count = tensor.use_count();
  return count == 1 ||
         (count == 2 && tensor.unsafeGetTensorImpl()->pyobj_slot()->has_unique_reference());
}

size_t count_references(const c10::Storage& storage) {
  return storage.use_count() - storage.unsafeGetStorageImpl()->pyobj_slot()->has_unique_reference();
}

const void* python_object_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
}

// As Tensor::is_leaf and grad_dtype, without their virtual calls: every round asks it of every
// parameter.
std::optional<at::ScalarType> gradient_type_of(const at::Tensor& tensor) {
  const AutogradMeta* meta = meta_of(tensor);
  return !meta || meta->grad_fn_ ? tensor.scalar_type() : meta->grad_dtype(tensor);
}

void replace_data(const at::Tensor& leaf, const at::Tensor& data) {
  c10::TensorImpl& target = *leaf.unsafeGetTensorImpl();
  // An accumulator insists on the type and the device that it was made for.
  auto* meta = static_cast<AutogradMeta*>(target.autograd_meta());
  if (meta && (leaf.dtype() != data.dtype() || leaf.device() != data.device())) {
    const std::lock_guard lock(meta->mutex_);
    meta->grad_accumulator_.reset();
  }
  const bool was_inference = target.is_inference();
  target.shallow_copy_from(data.getIntrusivePtr());
  if (was_inference && !target.is_inference()) target.set_version_counter(c10::VariableVersion(0));
}

void set_dispatching(const at::Tensor& tensor, bool dispatches) {
  tensor.unsafeGetTensorImpl()->set_python_dispatch(dispatches);
}

// Torch exports the address of a member of the current task, but not the task. Nothing else tells
// an outermost backward from an inner one before it ends. The extension is always compiled against
// the headers of the torch that it runs with, so the offset is right.
std::optional<Task> Task::current() {
  const auto* member = torch::autograd::get_current_graph_task_nodes_in_graph();
  if (!member) return std::nullopt;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
  const char* start = reinterpret_cast<const char*>(member) - offsetof(GraphTask, nodes_in_graph_);
#pragma GCC diagnostic pop
  return Task(reinterpret_cast<GraphTask*>(const_cast<char*>(start))->shared_from_this());
}

std::optional<Task> Task::lock(const std::weak_ptr<GraphTask>& handle) {
  std::shared_ptr<GraphTask> task = handle.lock();
  return task ? std::optional(Task(std::move(task))) : std::nullopt;
}

uint64_t Task::id() const { return task_->id_; }

bool Task::is_outermost() const { return task_->reentrant_depth_ == 0; }

bool Task::has_failed() const { return task_->has_error_; }

// As the engine does for a node that throws. The first error stands.
void Task::fail(std::exception_ptr error) const {
  task_->has_error_ = true;
  if (!task_->future_completed_.exchange(true)) task_->future_result_->setError(std::move(error));
}

// Tasks are numbered as they begin. Those that began on one CPU thread, or on the threads that took
// its place, share its queue. One that began on a device's thread has that device's.
std::function<bool(const Task&)> Task::test_for_outer() const {
  const void* queue =
      task_->owner_ == torch::autograd::CPU_DEVICE ? task_->cpu_ready_queue_.get() : nullptr;
  return [id = id(), queue](const Task& other) {
    return other.id() < id && (!queue || other.task_->cpu_ready_queue_.get() == queue);
  };
}

bool Task::runs_whole_graph() const { return task_->exec_info_.empty(); }

bool Task::will_run(Node* node) const {
  if (runs_whole_graph()) {
    return task_->nodes_in_graph_.contains(node) ||
           std::ranges::find(task_->graph_roots_, node) != task_->graph_roots_.end();
  }
  const auto info = task_->exec_info_.find(node);
  return info != task_->exec_info_.end() && info->second.needed_;
}

bool Task::will_accumulate(const at::Tensor& leaf) const {
  const AutogradMeta* meta = meta_of(leaf);
  Node* accumulator = meta ? address_in(meta->grad_accumulator_) : nullptr;
  return accumulator && will_run(accumulator);
}

std::function<std::string()> Task::error_reader() const {
  return [result = task_->future_result_] {
    const std::string message = result->hasError() ? result->tryRetrieveErrorMessage() : "";
    return message.substr(0, message.find('\n'));
  };
}

void Task::before_nodes_until(std::function<bool(const Task&)> test) {
  const std::lock_guard lock(observer.mutex);
  if (observer.tests.empty()) {
    observer.handle = at::addGlobalCallback(at::RecordFunctionCallback(on_node_start));
  }
  observer.tests.push_back(std::move(test));
}

void Task::queue_callback(std::function<void()> callback) {
  torch::autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

}  // namespace bucketred::autograd
