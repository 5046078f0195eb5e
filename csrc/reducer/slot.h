#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>

#include "autograd/grad_hook.h"
#include "core/prefetch.h"
#include "reducer/callbacks.h"
#include "reducer/options.h"
#include "reducer/view_backoff.h"

namespace bucketred {

// What an engine keeps for a parameter, for as long as the parameter keeps its slot.
class SlotState {
 public:
  virtual ~SlotState() = default;

  // Autograd is about to add to `.grad`. Only after `GradHook::enable_before_accumulate`.
  virtual void before_accumulate() = 0;
};

// One tensor of the module on this rank and, for a parameter, its gradient during a round. It is
// used under the group's lock, but for `before_accumulate`, which autograd calls without it.
class Slot final : public autograd::GradHook::Listener {
 public:
  using OnArrival = std::function<void(Slot&, const at::Tensor& incoming)>;

  Slot(NamedTensor entry, std::shared_ptr<const OnArrival> on_arrival);

  const std::string& name() const { return descriptor.name; }
  bool is_parameter() const { return grad_ != nullptr; }

  // See [Note: prefetching]. `prefetch_tensor` reads the slot, so call it a while later.
  void prefetch() const {
    bucketred::prefetch(
        this, reinterpret_cast<const char*>(&descriptor) - reinterpret_cast<const char*>(this));
  }
  void prefetch_tensor() const;

  // Brings the descriptor up to date, and returns whether it changed. `requires_grad` is left out:
  // GANs toggle it in every step, and the plan follows use anyway.
  bool inspect(const Route& route);

  // Sets the descriptor's `device_slot`. `seen` has the devices of the slots before this one.
  void number_device(std::vector<c10::Device>& seen);

  at::Tensor& grad() const { return *grad_; }  // Of a parameter only.

  at::ScalarType gradient_type() const;

  // The type in which its gradient can be summed without loss, whatever the route.
  at::ScalarType exact_type() const;

  // Whether `.grad` is a dense tensor that may go into the parameter's bucket.
  bool can_pack() const;

  // Throws unless the gradient has the shape of the parameter.
  void check_shape(const at::Tensor& gradient) const;

  // Empties `.grad` into `taken`, so that autograd starts a residual there.
  void take();

  // Whether a dense mean can be written to a gradient. Some derivatives are a zero without memory.
  static bool can_receive(const at::Tensor& gradient);

  void note_arrival(const at::Tensor& incoming);

  // The gradient that no bucket took, which may be undefined.
  const at::Tensor& leftover() const {
    return holds_mean || residual.defined() ? residual : grad();
  }

  // Ends the loan of `.grad`: what has gathered there becomes the residual.
  void give_back(at::Tensor mean);

  // Uninitialised, and laid out as autograd would.
  at::Tensor new_gradient() const;

  void end_round();

  // After a round in which no gradient arrived, remembers the one that is in `.grad`.
  void note_unarrived_gradient();

  // Whether `.grad` is still that one, zeroed or not, and was not assigned by hand since.
  bool holds_old_gradient() const;

  // Whether its gradients get memory of their own, and not the bucket's. See [Note: bucket views].
  bool user_keeps_gradients() const { return user_keeps_gradients_; }
  void note_kept(const c10::Storage& bucket_view);
  void pin_gradients();

  at::Tensor tensor;
  std::optional<autograd::GradHook> grad_hook;
  std::optional<Index> index;  // Its place in the roster, as long as it fits there.
  bool lazy;
  bool expects_sparse;
  bool is_wrapper;
  bool lacks_value = false;  // Materialised for another rank's sake, and without a value so far.

  // Whether a gradient has arrived since the last round, local backwards included, and whether one
  // had by the end of that round.
  bool has_arrived = false;
  bool had_arrived = false;
  uint32_t arrivals = 0;  // In this round.

  // What has become of this rank's gradient, as of `Engine::report`.
  enum class Delivery : uint8_t { none, on_time, late } delivery = Delivery::none;

  at::Tensor taken;           // What a bucket has taken out of `.grad`.
  at::Tensor residual;        // What has arrived since.
  bool is_in_bucket = false;  // `taken` is on its bucket view, so the mean will appear in it.
  bool holds_mean = false;    // `give_back` has been called.

  // `.grad` is memory that autograd made in this round, though the engine may still refer to it.
  bool made_by_autograd = false;

 private:
  void after_accumulate(const at::Tensor& incoming) override { (*on_arrival_)(*this, incoming); }
  void before_accumulate() override;
  void gather_residual();

  bool user_keeps_gradients_ = false;
  at::Tensor* grad_ = nullptr;  // Looking it up in every pass is two cache misses a parameter.
  std::shared_ptr<const OnArrival> on_arrival_;

  struct Inspected {
    c10::DimVector sizes, strides;
    at::ScalarType type, gradient_type;
    c10::Device device;
    c10::Layout layout;
    bool unbucketed, lazy;
    Route route;
  };
  std::optional<Inspected> inspected_;

 public:
  Descriptor descriptor;  // A round without changes reads no field from here on.
  std::shared_ptr<SlotState> engine_state;

 private:
  ViewBackoff view_backoff_;
  // It keeps no memory of the gradient's, and no new tensor can get the address meanwhile.
  std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> unarrived_;
};

// For a pass over slots, any of which may be null, that has come to position `at`.
template <typename Slots>
void prefetch_beyond(const Slots& slots, size_t at) {
  constexpr size_t kAhead = 6;
  if (at + 2 * kAhead < slots.size() && slots[at + 2 * kAhead]) slots[at + 2 * kAhead]->prefetch();
  if (at + kAhead < slots.size() && slots[at + kAhead]) slots[at + kAhead]->prefetch_tensor();
}

}  // namespace bucketred
