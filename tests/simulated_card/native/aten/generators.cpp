#include "aten/generators.h"

#include <ATen/CPUGeneratorImpl.h>

#include <array>

#include "aten/tensors.h"
#include "card/process.h"

namespace simulated_card {
namespace {

class CardGenerator final : public c10::GeneratorImpl {
 public:
  CardGenerator(c10::Device device, at::Generator inner)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)),
        inner(std::move(inner)) {}

  void set_current_seed(uint64_t seed) override { inner.set_current_seed(seed); }
  uint64_t current_seed() const override { return inner.current_seed(); }
  uint64_t seed() override { return inner.seed(); }
  void set_offset(uint64_t offset) override { inner.set_offset(offset); }
  uint64_t get_offset() const override { return inner.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    inner.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return inner.unsafeGetGeneratorImpl()->get_state();
  }

  at::Generator inner;

 private:
  GeneratorImpl* clone_impl() const override { return new CardGenerator(device(), inner.clone()); }
};

}  // namespace

at::Generator new_generator(int card) {
  return at::make_generator<CardGenerator>(device_of(card), at::detail::createCPUGenerator());
}

const at::Generator& default_generator(int card) {
  const c10::Device device = device_of(card);
  const auto lock = lock_cards();
  at::Generator& generator = immortal<std::array<at::Generator, kMaxCards>>()[device.index()];
  if (!generator.defined()) generator = new_generator(card);
  return generator;
}

at::Generator cpu_generator_of(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found '", generator.device(), "'");
  return generator.get<CardGenerator>()->inner;
}

}  // namespace simulated_card
