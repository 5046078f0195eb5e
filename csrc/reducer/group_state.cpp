#include "reducer/group_state.h"

namespace bucketred {

Reducer* GroupState::find(WrapperId id) const {
  const auto found = reducers.find(id);
  return found == reducers.end() || found->second->is_closed() ? nullptr : found->second.get();
}

Reducer& GroupState::require(WrapperId id, const char* call) const {
  if (Reducer* reducer = find(id)) return *reducer;
  throw Error(Error::Kind::usage,
              std::string("This bucketred.DDP no longer reduces: its module was wrapped again, or "
                          "another rank deleted it. Call ") +
                  call + " on the current wrapper.");
}

bool GroupState::any_reducer(c10::function_ref<bool(const Reducer&)> test) const {
  return std::ranges::any_of(reducers, [&](const auto& pair) { return test(*pair.second); });
}

void GroupState::clear_gradients() {
  for (const auto& [id, reducer] : reducers) reducer->clear_gradients();
}

Ledger GroupState::empty_ledger() const {
  std::vector<size_t> sizes;
  for (const auto& [id, reducer] : reducers) sizes.push_back(reducer->size());
  return Ledger(sizes);
}

bool GroupState::needs_notices() const {
  return any_reducer([](const Reducer& reducer) { return reducer.is_ordered(); });
}

void GroupState::launch_as_predicted(c10::function_ref<bool(Reducer&, size_t)> launch) {
  size_t position = 0;
  for (WrapperId id : launch_order.predicted()) {
    Reducer& reducer = *reducers.at(id);
    if (!reducer.part.in_round || !reducer.may_launch_before_ledger()) return;
    if (!launch(reducer, position++)) return;
  }
}

}  // namespace bucketred
