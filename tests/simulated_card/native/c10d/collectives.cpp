// Each of torch's collectives, as what every rank sends to every other.
#include "aten/tensors.h"
#include "c10d/nccl.h"

namespace simulated_card {
namespace {

using Tensors = Nccl::Tensors;

void check_type(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_cuda() && !tensor.is_sparse(), "Tensors must be CUDA and dense");
  const at::ScalarType type = tensor.scalar_type();
  TORCH_CHECK_TYPE(type != at::kShort && !c10::isBarebonesUnsignedType(type),
                   "Input tensor data type is not supported for NCCL process group: ", type);
}

// NCCL sees an address and a count.
at::Tensor flat(const at::Tensor& tensor) {
  check_type(tensor);
  TORCH_CHECK_VALUE(tensor.is_contiguous(tensor.suggest_memory_format()),
                    "Tensors must be contiguous");
  const InsideCard inside;
  const at::Tensor real = tensor.is_complex() ? at::view_as_real(tensor) : tensor;
  return real.as_strided({real.numel()}, {1});
}

const at::Tensor& only(const Tensors& tensors) {
  TORCH_CHECK(tensors.size() == 1, "Expecting one tensor only but got ", tensors.size());
  return tensors.front();
}

// Torch copies these to or from one buffer, so they may have any strides.
Tensors one_for_each_rank(const Tensors& tensors, const at::Tensor& like, int size) {
  TORCH_CHECK_VALUE(std::ssize(tensors) == size, "Expected a tensor for each of ", size, " ranks");
  for (const at::Tensor& each : tensors) {
    check_type(each);
    TORCH_CHECK_TYPE(each.dtype() == like.dtype(), "All tensors must have the same type");
  }
  return tensors;
}

// Equal shares of all elements, or else these numbers of rows.
Tensors shares_of(const at::Tensor& whole, int size, std::vector<int64_t> rows = {}) {
  const at::Tensor elements = flat(whole);
  const InsideCard inside;
  if (rows.empty()) return elements.view({size, elements.numel() / size}).unbind();
  const int64_t row = whole.size(0) > 0 ? elements.numel() / whole.size(0) : 0;
  for (int64_t& each : rows) each *= row;
  return elements.split_with_sizes(rows);
}

void check_whole(const at::Tensor& whole, const at::Tensor& share, int size) {
  TORCH_CHECK_TYPE(whole.dtype() == share.dtype(), "Input and output must have the same type");
  TORCH_CHECK_VALUE(whole.numel() == share.numel() * size, "A tensor of ", whole.numel(),
                    " elements does not hold ", size, " shares of ", share.numel());
}

Tensors only_for(int rank, const at::Tensor& tensor, int size) {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size, "invalid root rank: ", rank);
  Tensors tensors(size);
  tensors[rank] = tensor;
  return tensors;
}

std::string amount(const at::Tensor& tensor) {
  return c10::str(tensor.numel(), " of ", tensor.scalar_type());
}

std::string name_of(const c10d::ReduceOp& op) {
  constexpr std::array kNames{"sum", "mean", "product", "min", "max"};
  TORCH_CHECK_VALUE(op.op_ < kNames.size(), "The simulated NCCL has no reduction ", +op.op_);
  return kNames[op.op_];
}

Call collective(std::string name, std::string arguments, const Tensors& sent,
                const Tensors& received, std::optional<c10d::ReduceOp> op = {}) {
  Call call{std::move(name), op ? arguments + ", " + name_of(*op) : arguments, {}};
  for (int peer = 0; peer < std::ssize(sent); ++peer) {
    call.transfers.push_back({Transfer::Kind::collective, peer, sent[peer], received[peer], op});
  }
  return call;
}

Call all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, int size) {
  const Tensors same(size, flat(tensor));
  return collective("all_reduce", amount(tensor), same, same, op);
}

}  // namespace

Nccl::Handle Nccl::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return submit({{all_reduce(only(tensors), options.reduceOp, size_)}, tensors, options.asyncOp});
}

Nccl::Handle Nccl::allreduce_coalesced(Tensors& tensors,
                                       const c10d::AllreduceCoalescedOptions& options) {
  Batch batch{{}, tensors, options.asyncOp};
  for (const auto& each : tensors) batch.calls.push_back(all_reduce(each, options.reduceOp, size_));
  return submit(std::move(batch));
}

Nccl::Handle Nccl::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const at::Tensor mine = flat(only(tensors));
  const Tensors received(size_, rank_ == options.rootRank ? mine : at::Tensor());
  const Call call = collective("reduce", c10::str(amount(mine), ", to ", options.rootRank),
                               only_for(options.rootRank, mine, size_), received, options.reduceOp);
  return submit({{call}, tensors, options.asyncOp});
}

Nccl::Handle Nccl::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const at::Tensor mine = flat(only(tensors));
  Tensors sent(size_, rank_ == options.rootRank ? mine : at::Tensor());
  Tensors received = only_for(options.rootRank, mine, size_);
  sent[rank_] = received[rank_] = at::Tensor();
  if (size_ == 1) sent = received = {mine};
  const std::string arguments = c10::str(amount(mine), ", from ", options.rootRank);
  return submit({{collective("broadcast", arguments, sent, received)}, tensors, options.asyncOp});
}

Nccl::Handle Nccl::allgather(TensorLists& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options) {
  const at::Tensor& mine = only(inputs);
  const Call call =
      collective("all_gather", c10::str(mine.scalar_type()), Tensors(size_, flat(mine)),
                 one_for_each_rank(outputs.at(0), mine, size_));
  return submit({{call}, outputs[0], options.asyncOp});
}

Nccl::Handle Nccl::_allgather_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::AllgatherOptions& options) {
  Tensors outputs{output}, inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

Nccl::Handle Nccl::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                   const c10d::AllgatherOptions& options) {
  Batch batch{{}, outputs, options.asyncOp};
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_whole(outputs.at(i), inputs[i], size_);
    batch.calls.push_back(collective("all_gather", amount(inputs[i]),
                                     Tensors(size_, flat(inputs[i])),
                                     shares_of(outputs[i], size_)));
  }
  return submit(std::move(batch));
}

Nccl::Handle Nccl::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                  const c10d::ReduceScatterOptions& options) {
  const at::Tensor& mine = only(outputs);
  const Call call = collective("reduce_scatter", c10::str(mine.scalar_type()),
                               one_for_each_rank(inputs.at(0), mine, size_),
                               Tensors(size_, flat(mine)), options.reduceOp);
  return submit({{call}, outputs, options.asyncOp});
}

Nccl::Handle Nccl::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                        const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output}, inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

Nccl::Handle Nccl::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                   const c10d::ReduceScatterOptions& options) {
  Batch batch{{}, outputs, options.asyncOp};
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_whole(inputs[i], outputs.at(i), size_);
    batch.calls.push_back(collective("reduce_scatter", amount(outputs[i]),
                                     shares_of(inputs[i], size_), Tensors(size_, flat(outputs[i])),
                                     options.reduceOp));
  }
  return submit(std::move(batch));
}

Nccl::Handle Nccl::gather(TensorLists& outputs, Tensors& inputs,
                          const c10d::GatherOptions& options) {
  const at::Tensor& mine = only(inputs);
  const bool is_root = rank_ == options.rootRank;
  const Tensors all = is_root ? one_for_each_rank(outputs.at(0), mine, size_) : Tensors(size_);
  const Call call = collective("gather", c10::str(amount(mine), ", to ", options.rootRank),
                               only_for(options.rootRank, flat(mine), size_), all);
  return submit({{call}, is_root ? all : Tensors(), options.asyncOp});
}

Nccl::Handle Nccl::scatter(Tensors& outputs, TensorLists& inputs,
                           const c10d::ScatterOptions& options) {
  const at::Tensor& mine = only(outputs);
  const bool is_root = rank_ == options.rootRank;
  const Tensors all = is_root ? one_for_each_rank(inputs.at(0), mine, size_) : Tensors(size_);
  const Call call = collective("scatter", c10::str(amount(mine), ", from ", options.rootRank), all,
                               only_for(options.rootRank, flat(mine), size_));
  return submit({{call}, outputs, options.asyncOp});
}

Nccl::Handle Nccl::alltoall(Tensors& outputs, Tensors& inputs,
                            const c10d::AllToAllOptions& options) {
  const at::Tensor& first = inputs.at(0);
  const Call call =
      collective("all_to_all", c10::str(first.scalar_type()),
                 one_for_each_rank(inputs, first, size_), one_for_each_rank(outputs, first, size_));
  return submit({{call}, outputs, options.asyncOp});
}

Nccl::Handle Nccl::alltoall_base(at::Tensor& output, at::Tensor& input,
                                 std::vector<int64_t>& output_rows,
                                 std::vector<int64_t>& input_rows,
                                 const c10d::AllToAllOptions& options) {
  c10d::checkSplitSizes(input_rows, input, size_);
  c10d::checkSplitSizes(output_rows, output, size_);
  const Call call =
      collective("all_to_all", c10::str(input.scalar_type()), shares_of(input, size_, input_rows),
                 shares_of(output, size_, output_rows));
  return submit({{call}, {output}, options.asyncOp});
}

Nccl::Handle Nccl::send(Tensors& tensors, int peer, int) {
  return submit_one_way(Transfer::Kind::send, tensors, peer);
}

Nccl::Handle Nccl::recv(Tensors& tensors, int peer, int) {
  return submit_one_way(Transfer::Kind::receive, tensors, peer);
}

// Unless the group was connected at its start, a lone send gets a communicator of two ranks.
Nccl::Handle Nccl::submit_one_way(Transfer::Kind kind, const Tensors& tensors, int peer) {
  const bool sends = kind == Transfer::Kind::send, is_in_pair = !batch_ && !is_eager_;
  Transfer transfer{kind, is_in_pair ? peer > rank_ : peer, {}, {}};
  (sends ? transfer.sent : transfer.received) = flat(only(tensors));
  const std::string arguments = c10::str(amount(tensors[0]), sends ? ", to " : ", from ", peer);
  const Batch batch{{{sends ? "send" : "receive", arguments, {transfer}}}, tensors};
  return is_in_pair ? launch(batch, peer) : submit(batch);
}

Nccl::Handle Nccl::barrier(const c10d::BarrierOptions& options) {
  const int guess = rank_ % at::detail::getCUDAHooks().deviceCount();
  const at::Device device = options.device_ids.empty()
                                ? bound_device_id_.value_or(last_device_.value_or(device_of(guess)))
                                : device_of(options.device_ids.front());
  const at::Tensor zero = at::zeros({1}, at::TensorOptions(device).dtype(at::kFloat));
  return launch({{all_reduce(zero, c10d::ReduceOp::SUM, size_)}, {}, options.asyncOp, true});
}

}  // namespace simulated_card
