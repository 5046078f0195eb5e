#pragma once

namespace bucketred {

// [Note: interception]
// Every operation on a sharded tensor passes through one boxed kernel, above autograd. It pins the
// tensors whose values the operation reads, and refuses a write. So a weight or a view is gathered
// however it is reached: outside its module, or by any node of any backward.
//
// Outside its module a sharded tensor is also of the Python class ShardedTensor. Its
// `__torch_dispatch__` gets only writes, some of which are collective, and operations that a
// dispatch mode or another class handles, inside which torch turns this kernel off.
//
// Registers the kernel, at the first call.
void intercept_sharded_tensors();

}  // namespace bucketred
