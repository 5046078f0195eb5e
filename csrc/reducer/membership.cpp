#include "reducer/membership.h"

#include "reducer/group_state.h"

namespace bucketred {

void ElasticMembership::run(GroupState& group, c10::function_ref<void()> attempt, bool trains) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point began = Clock::now();
  std::exception_ptr agreed;
  for (bool stands = false; !stands;) {
    if (trains) check_quorum();
    agreed = nullptr;
    try {
      if (!is_connected_) connect(group);
      transport_->check();
      try {
        attempt();
      } catch (const Error& error) {
        if (!error.is_agreed()) throw;
        agreed = std::current_exception();
      }
      vote();
      stands = true;
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::peer_lost) throw;
      group.notices.reset();  // Their thread uses the generation's channel.
      transport_->check_not_interrupted();
      const std::chrono::duration<double> waited = Clock::now() - began;
      const auto verdict = protocol_->recover(error.what(), waited.count());
      shortage_ = verdict.shortage;
      if (!(stands = verdict.stands)) undo(group);
    }
  }
  protocol_->commit();
  for (auto& [id, reducer] : group.reducers) reducer->commit();
  transport_->clean_up();
  if (agreed) std::rethrow_exception(agreed);
}

void ElasticMembership::check_quorum() const {
  if (!shortage_.empty()) throw Error(Error::Kind::too_few, shortage_);
}

void ElasticMembership::vote() {
  protocol_->hold();
  uint64_t vote[] = {1};
  transport_->channel().all_reduce_or({"the vote that ends a call"}, vote);
}

void ElasticMembership::undo(GroupState& group) {
  transport_->drop();  // First, so that no rank trusts what it reads of this one's from now on.
  for (auto& [id, reducer] : group.reducers) reducer->undo();
  is_connected_ = false;
}

// A deleted wrapper may have left some ranks and not others, and a replacement has all that its
// script has made. So those that are not open on all ranks leave now.
void ElasticMembership::connect(GroupState& group) {
  transport_->follow(protocol_->connect());
  is_connected_ = true;
  const auto word = [](WrapperId id) { return " " + std::to_string(id) + ","; };
  std::string mine = std::to_string(group.next_id);
  for (const auto& [id, reducer] : group.reducers) mine += reducer->is_closed() ? "" : word(id);
  for (const Answer& answer :
       all_gather_bytes(transport_->channel(), {"the start of a new generation"}, mine)) {
    group.next_id = std::max(group.next_id, static_cast<WrapperId>(std::stoul(answer.text)));
    std::erase_if(group.reducers, [&](const auto& pair) {
      const bool leaves = answer.text.find(word(pair.first)) == std::string::npos;
      if (leaves) pair.second->close();
      return leaves;
    });
  }
  group.launch_order = {};
  for (const auto& [id, reducer] : group.reducers) group.launch_order.add(id);
}

}  // namespace bucketred
