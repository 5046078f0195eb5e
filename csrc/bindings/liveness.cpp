#include <pybind11/chrono.h>

#include "bindings/python.h"
#include "liveness/lookout.h"
#include "liveness/mailbox.h"
#include "transport/wire.h"

namespace bucketred {

void bind_liveness(py::module_& module) {
  using namespace liveness;
  py::class_<Tripwire, std::shared_ptr<Tripwire>>(module, "Tripwire")
      .def(py::init<>())
      .def("trip", &Tripwire::trip, WithoutGil())
      .def_property_readonly("is_tripped", &Tripwire::is_tripped)
      .def("blame", &Tripwire::blame, WithoutGil())
      .def("check", &Tripwire::check);

  py::class_<Lookout, Tripwire, std::shared_ptr<Lookout>>(module, "Lookout")
      .def(py::init<uint64_t, int, int, std::optional<Seconds>>())
      .def_property_readonly("address", &Lookout::address)
      .def("neighbours", &Lookout::neighbours)
      .def("watch", &Lookout::watch)
      .def("leave", &Lookout::leave, WithoutGil());

  py::class_<Message>(module, "Message")
      .def(py::init<uint32_t, uint32_t, uint64_t, uint64_t>())
      .def_readonly("kind", &Message::kind)
      .def_readonly("token", &Message::token)
      .def_readonly("value", &Message::value)
      .def_property_readonly("is_loss", [](const Message& it) { return it.kind == Mailbox::kLoss; })
      .def_property_readonly("is_silence", [](const Message& it) {
        return static_cast<Lines::Cause>(it.detail) == Lines::Cause::silent;
      });

  py::class_<Mailbox>(module, "Mailbox")
      .def(py::init<uint64_t, uint64_t, Seconds>())
      .def_property_readonly("address", [](Mailbox& self) { return self.lines().address(); })
      .def("watch", [](Mailbox& self,
                       const std::map<uint64_t, std::string>& all) { self.lines().watch(all); })
      .def("tell", [](Mailbox& self, const Message& message) { self.lines().tell(message); })
      .def("close", [](Mailbox& self) { self.lines().close(); })
      .def("post", &Mailbox::post)
      .def("collect", &Mailbox::collect, WithoutGil());

  module.def(
      "sever", [](const c10::intrusive_ptr<c10d::ProcessGroup>& group) { sever(*group); },
      WithoutGil());
}

}  // namespace bucketred
