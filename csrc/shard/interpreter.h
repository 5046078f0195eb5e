#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <any>

#include "core/error.h"

namespace bucketred {

// What sharded tensors need of Python. Any thread may call it, with the GIL or without.
class Interpreter {
 public:
  // The bindings set it before the first tensor is sharded.
  static inline Interpreter* instance = nullptr;

  virtual ~Interpreter() = default;

  virtual void with_gil(c10::function_ref<void()> action) = 0;
  virtual void without_gil(c10::function_ref<void()> action) = 0;

  // As an exception that keeps its Python class on its way out of one of torch's functions.
  [[noreturn]] virtual void raise(const Error& error) = 0;
  virtual void refuse_write(const at::Tensor& sharded, const std::string& how) = 0;
  virtual void copy(const at::Tensor& sharded, const at::Tensor& source) = 0;  // Collective.
  virtual void refuse_if_capturing(const at::Tensor& sharded) = 0;

  // Makes a view that is a `torch.Tensor` a `ShardedTensor`.
  virtual void give_view_its_class(const at::Tensor& view) = 0;

  // These need the GIL. `make_ordinary` returns the class that `make_sharded` takes, or nothing if
  // the tensor is ordinary already.
  virtual std::any make_ordinary(const at::Tensor& sharded) = 0;
  virtual void make_sharded(const at::Tensor& tensor, const std::any& its_class) = 0;

  // Puts back the data that a tensor had. Returns false if it has lost them by right, to an edit.
  virtual bool restore(const at::Tensor& tensor, const at::Tensor& data) = 0;
};

}  // namespace bucketred
