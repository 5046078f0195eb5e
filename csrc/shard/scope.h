#pragma once

#include <any>
#include <span>

#include "shard/sharded_param.h"

namespace bucketred {

// The tensors of one unit, as a module holds them.
struct UnitTensors {
  std::vector<WeakTensor> tensors;
  bool is_wrapped;  // Some are inside another class of tensor, whose operations pin nothing.
};

using ModuleUnits = std::vector<std::shared_ptr<const UnitTensors>>;

// The units that a call of a module has added to those of the calls around it. It never changes.
struct ModuleCall {
  std::shared_ptr<const ModuleCall> outer;
  ModuleUnits units;
};

// [Note: scopes]
// While a module's forward runs, a scope pins its units and gives their tensors torch's own class.
// So native code and the compiler see ordinary parameters.
//
// Autograd numbers the nodes that a thread makes, and a log says which calls were open at each
// number. Torch's own nodes read through operations, and so gather only what they need. Any other
// node may take an address, and runs in a scope of the calls that it was made in. It is found by
// its number, and not from the module's outputs, so it does not matter how backward has reached it.
//
// A thread's scopes are a stack, and no other thread uses them.
class Scope {
 public:
  enum class Kind { forward, compiled_forward, custom_node, torch_node };

  explicit Scope(Kind kind) : kind_(kind), call_(outer_ ? outer_->call_ : nullptr) {
    innermost_ = this;
  }
  Scope(const Scope&) = delete;
  ~Scope();

  // Call one of these once. `enter` begins a call, and `resume` goes on with an earlier one. `last`
  // keeps the call for these units, to use again inside the same outer one.
  void enter(const ModuleUnits& units, std::shared_ptr<const ModuleCall>& last);
  void resume(std::shared_ptr<const ModuleCall> call);

  // Throws if the module has changed a sharded tensor. Without this the change is dropped.
  void close();

  static bool is_open() { return innermost_ != nullptr; }
  static std::shared_ptr<const ModuleCall> current_call();

  // Pins the tensor until the innermost scope ends, if there is one.
  static void keep(const at::Tensor& sharded);

  // For each view that an operation returns to its caller. One that has no memory, or that Python
  // still holds when it loses it, becomes a ShardedTensor.
  static void add_view(const at::Tensor& view);

  // At each step. The log keeps the calls of the last few.
  static void trim_log();

 private:
  struct Member {
    at::Tensor tensor;
    at::Tensor data = {};  // What it was. Only the scope that has changed its class has this.
    std::any sharded_class = {};
    uint32_t version = 0;
  };

  void open(const ModuleUnits& units);
  std::optional<Member> restore_members();
  void release_views();

  static inline thread_local Scope* innermost_ = nullptr;

  const Kind kind_;
  Scope* const outer_ = innermost_;
  std::shared_ptr<const ModuleCall> call_;
  bool is_logged_ = false;
  c10::SmallVector<Member, 2> members_;
  c10::SmallVector<Pin, 2> pins_;
  c10::SmallVector<WeakTensor, 2> views_;
};

// Null if the node was made in no module with sharded tensors, or too long ago.
std::shared_ptr<const ModuleCall> call_of_node(uint64_t thread, uint64_t number);

// For each new unit. From the first on, each node of every backward runs in a scope.
void open_scopes_in_backward(const UnitTensors& unit);

}  // namespace bucketred
