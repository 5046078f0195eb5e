// The parts beneath the reducer: for setting shared memory up, and for tests and benchmarks.
#include "bindings/python.h"
#include "comm/elastic_transport.h"
#include "comm/packer.h"
#include "diagnostics/floor.h"
#include "kernels/cuda_module.h"
#include "kernels/pack.h"
#include "kernels/sum.h"

namespace bucketred {

void bind_transport(py::module_& module) {
  using shm::Segment;
  py::class_<Segment, std::shared_ptr<Segment>>(module, "Segment")
      .def_static("create", &Segment::create)
      .def(py::init<int, int, int>())
      .def("is_present", &Segment::is_present);

  py::class_<SharedMemory>(module, "SharedMemory")
      .def(py::init<std::shared_ptr<Segment>, std::chrono::milliseconds, bool,
                    std::shared_ptr<AbortSignal>>(),
           "segment"_a, "timeout"_a, "has_spare_cores"_a, "abort_signal"_a)
      .def_readwrite("has_spare_cores", &SharedMemory::has_spare_cores);

  py::class_<Work>(module, "Work")
      .def("then",
           [](Work& work, Work::Step step) { return std::move(work).then(std::move(step)); })
      .def("wait", &Work::wait, WithoutGil());

  py::class_<Communicator, std::shared_ptr<Communicator>>(module, "PointToPoint")
      .def(py::init(&wrap_point_to_point))
      .def("send", &Communicator::send, WithoutGil())
      .def("receive", &Communicator::receive, WithoutGil());

  py::class_<Transport> type(module, "Transport");
  type.def(py::init(&wrap_transport));
  // For tests. Until it has a generation, the elastic transport forwards to the solo one.
  type.def_static("elastic", [] { return std::unique_ptr<Transport>(new ElasticTransport); });
  type.def("follow", [](Transport& elastic, const py::object& communicators,
                        std::optional<SharedMemory> memory) {
    dynamic_cast<ElasticTransport&>(elastic).follow(
        {wrap_transport(communicators, std::move(memory)), abort_signal_of(communicators), {}});
  });
  const auto def = [&](const char* name, auto function) { def_without_gil(type, name, function); };
  def("allocate", &Transport::allocate);
  def("all_reduce", [](Transport& self, const at::Tensor& tensor, double scale,
                       const std::vector<std::pair<int64_t, int64_t>>& zeros) {
    SumOptions options{scale};
    for (const auto& [offset, numel] : zeros) options.zeros.push_back({offset, numel});
    return self.all_reduce(tensor, options);
  });
  def("all_reduce_mean", &all_reduce_mean);
  def("reduce_scatter", &Transport::reduce_scatter);
  def("all_gather", &Transport::all_gather);
  def("broadcast", &Transport::broadcast);
  def("all_to_all", &Transport::all_to_all);
  def("all_reduce_or", [](Transport& self, const at::Tensor& words) {
    auto* first = reinterpret_cast<uint64_t*>(words.data_ptr<int64_t>());
    self.channel().all_reduce_or({"all_reduce_or()"}, {first, static_cast<size_t>(words.numel())});
  });
  def("all_gather_bytes", [](Transport& self, const std::string& call, const std::string& mine) {
    return all_gather_bytes(self.channel(), {call, /*stands_alone=*/true}, mine);
  });
}

// For tests and benchmarks, which are trusted to describe their pieces truly.
void bind_kernels(py::module_& module) {
  using namespace kernels;
  BIND_ENUM(module, "Mode", Mode, pack, unpack, add);
  BIND_ENUM(module, "Launcher", Launcher, automatic, tiles_on_cpu, foreach);

  using PieceTuple = std::tuple<std::optional<at::Tensor>, int64_t, int64_t, std::vector<int64_t>>;
  using Tuples = std::vector<PieceTuple>;
  const auto def = [&](const char* name, auto function) {
    def_without_gil(module, name, function);
  };
  static constexpr auto pieces_of = [](const Tuples& tuples, const at::Tensor& bucket) {
    std::vector<Piece> pieces;
    for (const auto& [tensor, offset, numel, order] : tuples) {
      TORCH_CHECK(offset >= 0 && offset + numel <= bucket.numel(), "piece outside the bucket");
      pieces.push_back({tensor ? &*tensor : nullptr, offset, numel, order});
    }
    return pieces;
  };
  def("move", [](Mode mode, const Tuples& tuples, at::Tensor bucket, double scale, Launcher how) {
    move(mode, pieces_of(tuples, bucket), bucket, scale, how);
  });
  def("pack_with_flags", [](const Tuples& tuples, at::Tensor bucket, double scale, Launcher how) {
    Flags flags = pack_with_flags(pieces_of(tuples, bucket), bucket, scale, how);
    return std::pair(flags.nonfinite, flags.pieces);
  });
  module.def("is_fused", &is_fused);
  py::class_<CudaImage>(module, "CudaImage").def(py::init<std::string, int, int, std::string>());
  module.def("set_cuda_images", &set_cuda_images);
  module.def("cuda_failure", &cuda_failure);

  // Prepares a pack, so that a benchmark does not time the conversion of its arguments.
  module.def("packer", [](std::vector<at::Tensor> tensors, at::Tensor bucket, double scale) {
    int64_t numel = 0;
    for (const at::Tensor& tensor : tensors) numel += tensor.numel();
    TORCH_CHECK(numel <= bucket.numel(), "piece outside the bucket");
    return py::cpp_function([=] {
      Packer packer(bucket, {scale});
      for (const at::Tensor& tensor : tensors) packer.append(tensor);
      packer.pack();
    });
  });

  BIND_ENUM(module, "Instructions", Instructions, portable, avx2, avx512);
  module.def("best_instructions", &best_instructions);
  module.def("sum", [](const std::vector<std::pair<at::Tensor, double>>& terms,
                       const std::vector<at::Tensor>& outputs, Instructions instructions) {
    std::vector<Addend> addends;
    for (const auto& [tensor, scale] : terms) addends.push_back({tensor.const_data_ptr(), scale});
    std::vector<void*> targets;
    for (const at::Tensor& tensor : outputs) targets.push_back(tensor.data_ptr());
    sum(type_of(outputs.at(0)).value(), addends, targets, outputs[0].nbytes(), instructions);
  });

  def("average_share", [](const std::vector<at::Tensor>& all, const at::Tensor& counter, int rank) {
    std::vector<float*> buffers;
    for (const at::Tensor& tensor : all) buffers.push_back(tensor.data_ptr<float>());
    bench::average_share(buffers, all.at(0).numel(), *counter.data_ptr<int64_t>(), rank);
  });
}

}  // namespace bucketred
