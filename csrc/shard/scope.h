#pragma once

#include <any>

#include "shard/sharded_param.h"

namespace bucketred {

// What a call of a module pins, beyond the calls around it. Once it is shared, it never changes.
struct ModuleCall {
  explicit ModuleCall(std::shared_ptr<const ModuleCall> around)
      : outer(std::move(around)), is_wrapped(outer && outer->is_wrapped) {}

  bool has_unit(uint64_t id) const {
    return outer && (std::ranges::count(outer->units, id) || outer->has_unit(id));
  }
  bool operator==(const ModuleCall&) const = default;

  std::shared_ptr<const ModuleCall> outer;
  bool is_wrapped;  // Some tensor is inside one of another class, whose operations pin nothing.
  c10::SmallVector<uint64_t, 2> units;
  c10::SmallVector<WeakTensor, 4> tensors;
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
  enum class Kind { forward, custom_node, torch_node };

  explicit Scope(Kind kind) : kind_(kind), call_(outer_ ? outer_->call_ : nullptr) {
    innermost_ = this;
  }
  Scope(const Scope&) = delete;
  ~Scope();

  // Call one of these once. `enter` begins a call, and `resume` goes on with an earlier one.
  void enter(std::shared_ptr<const ModuleCall> call);
  void resume(std::shared_ptr<const ModuleCall> call);

  // Throws if the module has changed a sharded tensor. Without this the change is dropped.
  void close();

  static bool is_open() { return innermost_ != nullptr; }
  static std::shared_ptr<const ModuleCall> current_call();

  // Gives the innermost scope, which there must be, one more pin.
  static void keep(Pin pin) { innermost_->pins_.push_back(std::move(pin)); }

  // After slices were written, native code in this thread's scopes is to read the new values.
  static void refresh_all();

  // For each view that an operation returns to its caller. One of a ShardedTensor is one too, and
  // any other becomes one if Python still holds it when it loses its memory.
  static void add_view(const at::Tensor& view, bool is_of_sharded_class);

  // At each step. The log keeps the calls of the last few.
  static void trim_log();

 private:
  struct Member {
    at::Tensor tensor;
    at::Tensor data = {};  // What it was. Only the scope that has changed its class has this.
    std::any sharded_class = {};
    uint64_t writes = 0, known_changes = 0;
  };

  void open(const ModuleCall* until);
  at::Tensor restore_members();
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

// As `Scope::resume`. Its units stay until backward has left that call.
void resume_in_backward(Scope& scope, std::shared_ptr<const ModuleCall> call);

// Until the innermost scope ends, or in a hook of backward until the next node. Elsewhere it does
// nothing.
void pin_for_now(const at::Tensor& sharded);

// For each new unit. From the first on, each node of every backward runs in a scope.
void open_scopes_in_backward(bool is_wrapped);

}  // namespace bucketred
