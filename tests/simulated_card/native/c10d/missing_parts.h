// What a CPU build of c10d lacks for CUDA tensors, beside NCCL.
#pragma once

namespace simulated_card {

void install_gloo_all_reduce();
void install_reducer_timer();

}  // namespace simulated_card
