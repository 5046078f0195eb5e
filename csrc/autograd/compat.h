// Every use of autograd's private parts, and all that differs between torch 2.11 and 2.16.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace torch::autograd {
struct GraphTask;
struct Node;
}  // namespace torch::autograd

namespace bucketred::autograd {

// Nodes are held by shared_ptr in torch 2.11 and by intrusive_ptr from 2.13, so only plain
// pointers cross this header.
using Node = torch::autograd::Node;

// The node that this thread is running, or null. In a backward's final callback it is the node
// that started that backward, if there is one.
Node* current_node();

// Each thread numbers the nodes that it makes, in ascending order.
uint64_t next_node_number();
uint64_t number_of(const Node& node);

// `is_only_reference` and `count_references` leave out the reference from an object's own Python
// wrapper, if nobody holds that wrapper. Torch keeps it for as long as the object lives.
bool is_only_reference(const at::Tensor& tensor);
size_t count_references(const c10::Storage& storage);

// A tensor's Python wrapper, or null.
const void* python_object_of(const at::Tensor& tensor);

// Whether anything in Python refers to that wrapper. The caller has a reference of its own.
bool is_held_by_python(const at::Tensor& tensor);

// The type that autograd casts a tensor's gradient to, if it insists on one.
std::optional<at::ScalarType> gradient_type_of(const at::Tensor& tensor);

// As `leaf.data = data`, which refuses to go between the meta device and a real one.
void replace_data(const at::Tensor& leaf, const at::Tensor& data);

// Whether operations on the tensor go to the `__torch_dispatch__` of its Python class.
void set_dispatching(const at::Tensor& tensor, bool dispatches);

// Undoes `release_data_and_set_meta_custom_data_ptr_error_msg_`, and returns that message.
std::optional<std::string> allow_data_access(c10::StorageImpl& storage);

struct NodeStart {
  uint64_t thread, number;  // Of its making.
  bool is_torchs;           // It reads tensors only through operations.
};

class RunningNode {
 public:
  virtual ~RunningNode() = default;
  virtual void finish() = 0;
};

// From now on, each node with a number runs between `begin` and the `finish` of its result. If
// either throws, the node runs all the same, and its backward then ends with that. Call it once.
void around_nodes(std::unique_ptr<RunningNode> (*begin)(const NodeStart&));

// One run of autograd's engine. Reentrant checkpointing nests them.
class Task {
 public:
  // The task that this thread is working for.
  static std::optional<Task> current();

  // A task that is alive, so that its callbacks are too. Holding it delays their destruction.
  static std::optional<Task> lock(const std::weak_ptr<torch::autograd::GraphTask>& handle);
  std::weak_ptr<torch::autograd::GraphTask> handle() const { return task_; }

  uint64_t id() const;
  bool is_outermost() const;
  bool has_failed() const;
  void fail(std::exception_ptr error) const;

  // For an inner task. The test says whether another task may enclose this one. It can outlive
  // both tasks.
  std::function<bool(const Task&)> test_for_outer() const;

  bool will_run(Node* node) const;
  bool will_accumulate(const at::Tensor& leaf) const;

  // False for torch.autograd.grad, and for a backward that was given `inputs`.
  bool runs_whole_graph() const;

  // Gives the first line of the task's error, or nothing. It outlives the task.
  std::function<std::string()> error_reader() const;

  // Calls `test` at the start of each node that any thread runs, until it returns true. It holds up
  // all of those, so it is for a wait of a node or two.
  static void before_nodes_until(std::function<bool(const Task&)> test);

  // Calls `callback` when the current task has succeeded. If it fails, the callback is destroyed.
  static void queue_callback(std::function<void()> callback);

 private:
  explicit Task(std::shared_ptr<torch::autograd::GraphTask> task) : task_(std::move(task)) {}

  std::shared_ptr<torch::autograd::GraphTask> task_;
};

}  // namespace bucketred::autograd
