#include <pybind11/chrono.h>
#include <pybind11/functional.h>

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
           py::arg("segment"), py::arg("timeout"), py::arg("has_spare_cores"),
           py::arg("abort_signal"))
      .def_readwrite("has_spare_cores", &SharedMemory::has_spare_cores);

  py::class_<Work>(module, "Work")
      .def("then",
           [](Work& work, Work::Step step) { return std::move(work).then(std::move(step)); })
      .def("wait", &Work::wait, WithoutGil());

  py::class_<Communicator, std::shared_ptr<Communicator>>(module, "PointToPoint")
      .def(py::init(&wrap_point_to_point))
      .def("send", &Communicator::send, WithoutGil())
      .def("receive", &Communicator::receive, WithoutGil());

  py::class_<Transport>(module, "Transport")
      .def(py::init(&wrap_transport))
      // For tests. Until it has a generation, the elastic transport forwards to the solo one.
      .def_static("elastic", [] { return std::unique_ptr<Transport>(new ElasticTransport); })
      .def("follow",
           [](Transport& elastic, const py::object& communicators,
              std::optional<SharedMemory> memory) {
             dynamic_cast<ElasticTransport&>(elastic).follow(
                 {wrap_transport(communicators, std::move(memory)),
                  communicators.attr("abort_signal").cast<std::shared_ptr<AbortSignal>>(),
                  {}});
           })
      .def("allocate", &Transport::allocate, WithoutGil())
      .def(
          "all_reduce",
          [](Transport& transport, const at::Tensor& tensor, double scale,
             const std::vector<std::pair<int64_t, int64_t>>& zeros) {
            SumOptions options{scale};
            for (const auto& [offset, numel] : zeros) options.zeros.push_back({offset, numel});
            return transport.all_reduce(tensor, options);
          },
          WithoutGil())
      .def("all_reduce_mean", &all_reduce_mean, WithoutGil())
      .def("reduce_scatter", &Transport::reduce_scatter, WithoutGil())
      .def("all_gather", &Transport::all_gather, WithoutGil())
      .def("broadcast", &Transport::broadcast, WithoutGil())
      .def("all_to_all", &Transport::all_to_all, WithoutGil())
      .def(
          "all_reduce_or",
          [](Transport& transport, const at::Tensor& words) {
            auto* first = reinterpret_cast<uint64_t*>(words.data_ptr<int64_t>());
            transport.channel().all_reduce_or({"all_reduce_or()"},
                                              {first, static_cast<size_t>(words.numel())});
          },
          WithoutGil())
      .def(
          "all_gather_bytes",
          [](Transport& transport, const std::string& call, const std::string& mine) {
            return to_pairs(
                all_gather_bytes(transport.channel(), {call, /*stands_alone=*/true}, mine));
          },
          WithoutGil());
}

// For tests and benchmarks, which are trusted to describe their pieces truly.
void bind_kernels(py::module_& module) {
  using namespace kernels;
  py::enum_<Mode>(module, "Mode")
      .value("pack", Mode::pack)
      .value("unpack", Mode::unpack)
      .value("add", Mode::add);
  py::enum_<Launcher>(module, "Launcher")
      .value("automatic", Launcher::automatic)
      .value("tiles_on_cpu", Launcher::tiles_on_cpu)
      .value("foreach", Launcher::foreach);

  using PieceTuple = std::tuple<std::optional<at::Tensor>, int64_t, int64_t, std::vector<int64_t>>;
  static constexpr auto pieces_of = [](const std::vector<PieceTuple>& tuples,
                                       const at::Tensor& bucket) {
    std::vector<Piece> pieces;
    for (const auto& [tensor, offset, numel, order] : tuples) {
      TORCH_CHECK(offset >= 0 && offset + numel <= bucket.numel(), "piece outside the bucket");
      pieces.push_back({tensor ? &*tensor : nullptr, offset, numel, order});
    }
    return pieces;
  };
  module.def(
      "move",
      [](Mode mode, const std::vector<PieceTuple>& tuples, const at::Tensor& bucket, double scale,
         Launcher launcher) { move(mode, pieces_of(tuples, bucket), bucket, scale, launcher); },
      WithoutGil());
  module.def(
      "pack_with_flags",
      [](const std::vector<PieceTuple>& tuples, const at::Tensor& bucket, double scale,
         Launcher launcher) {
        Flags flags = pack_with_flags(pieces_of(tuples, bucket), bucket, scale, launcher);
        return std::pair(flags.nonfinite, flags.pieces);
      },
      WithoutGil());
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

  py::enum_<Instructions>(module, "Instructions")
      .value("portable", Instructions::portable)
      .value("avx2", Instructions::avx2)
      .value("avx512", Instructions::avx512);
  module.def("best_instructions", &best_instructions);
  module.def("sum", [](const std::vector<std::pair<at::Tensor, double>>& terms,
                       const std::vector<at::Tensor>& outputs, Instructions instructions) {
    std::vector<Addend> addends;
    for (const auto& [tensor, scale] : terms) addends.push_back({tensor.const_data_ptr(), scale});
    std::vector<void*> targets;
    for (const at::Tensor& tensor : outputs) targets.push_back(tensor.data_ptr());
    sum(type_of(outputs.at(0)).value(), addends, targets, outputs[0].nbytes(), instructions);
  });

  module.def(
      "average_share",
      [](const std::vector<at::Tensor>& tensors, const at::Tensor& counter, int rank) {
        std::vector<float*> buffers;
        for (const at::Tensor& tensor : tensors) buffers.push_back(tensor.data_ptr<float>());
        bench::average_share(buffers, tensors.at(0).numel(), *counter.data_ptr<int64_t>(), rank);
      },
      WithoutGil());
}

}  // namespace bucketred
