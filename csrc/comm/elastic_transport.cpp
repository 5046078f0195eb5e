#include "comm/elastic_transport.h"

#include <thread>

#include "comm/solo.h"
#include "core/error.h"

namespace bucketred {
namespace {

class Doomed final : public Work {
 public:
  explicit Doomed(Error error) : error_(std::move(error)) {}
  void wait() override { throw error_; }

 private:
  const Error error_;
};

}  // namespace

void ElasticTransport::follow(Membership::Generation generation) {
  now_ = std::move(generation);
  restart();
}

void ElasticTransport::drop() {
  if (now_.transport) {
    hang_up();
    if (auto remains = now_.transport->remains()) remains_.push_back(std::move(remains));
  }
  now_ = {make_solo_transport(), std::make_shared<AbortSignal>(), {0}};
}

// Over c10d, dropping a generation has closed its sockets.
bool ElasticTransport::is_past_quiet() const {
  return std::ranges::none_of(remains_, &Remains::can_be_written);
}

void ElasticTransport::clean_up() {
  if (!remains_.empty()) std::thread([gone = std::exchange(remains_, {})] {}).detach();
}

std::unique_ptr<Work> ElasticTransport::launch(
    c10::function_ref<std::unique_ptr<Work>(Transport&)> collective) {
  try {
    check();
    return collective(*now_.transport);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::peer_lost) throw;
    now_.abort_signal->trip(error.what());
    return std::make_unique<Doomed>(error);
  }
}

std::unique_ptr<Work> ElasticTransport::sum(const at::Tensor& tensor, const Term& term) {
  return launch([&](Transport& transport) { return transport.sum(tensor, term); });
}

std::unique_ptr<Work> ElasticTransport::scatter(const at::Tensor& all, const at::Tensor& mine) {
  return launch([&](Transport& transport) { return transport.scatter(all, mine); });
}

std::unique_ptr<Work> ElasticTransport::broadcast(const at::Tensor& tensor, int source) {
  return launch([&](Transport& transport) { return transport.broadcast(tensor, source); });
}

std::unique_ptr<Work> ElasticTransport::gather(const at::Tensor& mine, const at::Tensor& all) {
  return launch([&](Transport& transport) { return transport.gather(mine, all); });
}

}  // namespace bucketred
