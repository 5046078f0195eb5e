// A card's random generators. Each draws from a CPU generator of its own.
#pragma once

#include <ATen/core/Generator.h>

namespace simulated_card {

at::Generator new_generator(int card);
const at::Generator& default_generator(int card);
at::Generator cpu_generator_of(const at::Generator& generator);

}  // namespace simulated_card
