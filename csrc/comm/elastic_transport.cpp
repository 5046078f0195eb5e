#include "comm/elastic_transport.h"

#include <thread>

#include "core/error.h"

namespace bucketred {

void ElasticTransport::follow(Generation generation) {
  now_ = std::move(generation);
  restart();
}

void ElasticTransport::drop() {
  if (now_.transport) {
    abort();
    if (auto memory = inner().retire()) retired_.push_back(std::move(memory));
  }
  now_ = {make_solo_transport(), std::make_shared<AbortSignal>(), {0}};
}

// Over c10d, dropping a generation has closed its sockets.
bool ElasticTransport::can_reuse_retired_memory() const {
  return std::ranges::none_of(retired_, &RetiredMemory::can_be_written);
}

void ElasticTransport::clean_up() {
  if (!retired_.empty()) std::thread([gone = std::exchange(retired_, {})] {}).detach();
}

Work ElasticTransport::launch(c10::function_ref<Work()> collective) {
  try {
    check();
    return collective();
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::peer_lost) throw;
    now_.abort_signal->abort(error.what());
    return Work([error] { throw error; });
  }
}

}  // namespace bucketred
