#pragma once

#include <chrono>

#include "comm/communicator.h"
#include "shard/unit.h"

namespace bucketred {

// A thread that sends this rank's shares to whoever asks, whatever the rank is doing. It outlives
// the model: it goes on until every other rank has said that it will ask no more.
class GatherServer {
 public:
  static constexpr int kShareTag = 1;

  GatherServer(std::shared_ptr<const Units> units, std::shared_ptr<Communicator> communicator);
  ~GatherServer();

  // Asks the server of `owner`, which answers with `parts_of` its share.
  Work ask(int owner, size_t unit);

  // The runs of `owner` as messages of their own, which can go straight to their place. Or nothing,
  // if they are so short that its share travels as one.
  static std::vector<Run> parts_of(const Unit& unit, int owner);

  // For the end of the process. It says that this rank will ask no more, and waits until the others
  // have too, or have been silent for `patience`: they may be waiting for this one to die.
  static void finish_all(std::chrono::milliseconds patience);

  struct State;

 private:
  const std::shared_ptr<State> state_;
};

}  // namespace bucketred
