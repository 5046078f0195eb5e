#include "elastic/relay.h"

#include "core/error.h"
#include "transport/solo.h"

namespace bucketred {
namespace {

class Doomed final : public Flight {
 public:
  explicit Doomed(Error error) : error_(std::move(error)) {}
  void wait() override { throw error_; }

 private:
  const Error error_;
};

}  // namespace

void Relay::follow(Membership::Generation generation) { now_ = std::move(generation); }

void Relay::drop() {
  if (now_.tripwire) hang_up();
  now_ = {make_solo_transport(), std::make_shared<Tripwire>(), {0}};
}

std::unique_ptr<Flight> Relay::launch(
    c10::function_ref<std::unique_ptr<Flight>(Transport&)> collective) {
  try {
    check();
    return collective(*now_.transport);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::peer_lost) throw;
    now_.tripwire->trip(error.what());
    return std::make_unique<Doomed>(error);
  }
}

std::unique_ptr<Flight> Relay::sum(const at::Tensor& tensor, const Term& term) {
  return launch([&](Transport& transport) { return transport.sum(tensor, term); });
}

std::unique_ptr<Flight> Relay::scatter(const at::Tensor& all, const at::Tensor& mine) {
  return launch([&](Transport& transport) { return transport.scatter(all, mine); });
}

std::unique_ptr<Flight> Relay::broadcast(const at::Tensor& tensor, int source) {
  return launch([&](Transport& transport) { return transport.broadcast(tensor, source); });
}

std::unique_ptr<Flight> Relay::gather(const at::Tensor& mine, const at::Tensor& all) {
  return launch([&](Transport& transport) { return transport.gather(mine, all); });
}

}  // namespace bucketred
