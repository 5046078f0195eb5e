// For a transport that goes in pairs. A long run then travels from where it lies to where it is
// needed, as a message of its own, and only the short ones go through the bucket.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "core/shard_spec.h"

namespace bucketred {

bool is_long(const Run& run, const at::Tensor& bucket);

// The run's elements of a plain, contiguous tensor.
at::Tensor view_of(const Run& run, const at::Tensor& tensor);

// The messages that carry the share of `rank`, whose sizes are the same on all ranks. For a long
// run, `elsewhere` may name the whole tensor to use in place of `share`.
std::vector<at::Tensor> messages_of(
    const Shares& shares, int rank, const at::Tensor& share,
    const std::function<const at::Tensor*(const Run&)>& elsewhere = nullptr);

}  // namespace bucketred
