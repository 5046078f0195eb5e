#pragma once

#include <span>

#include "comm/transport.h"
#include "reducer/memory_check.h"

namespace bucketred {

struct SparseInput {
  at::Tensor mine;  // In any sparse layout, or undefined for zero.
  at::IntArrayRef shape;
  at::ScalarType type;
  c10::Device device;
};

// For each input, the sum over ranks times `scale`: coalesced, and in the ranks' layout if they
// have one. It is undefined where the ranks split the dimensions differently into sparse and dense.
// Adds what this rank sends to `bytes`. Collective. If `memory` fails, there are no sums.
std::vector<at::Tensor> sum_sparse(std::span<const SparseInput> inputs, double scale,
                                   Transport& transport, MemoryCheck& memory, int64_t& bytes);

// Makes `target` hold `value` and stay the same object, if their layouts allow it.
void assign_sparse(at::Tensor& target, const at::Tensor& value);

}  // namespace bucketred
