#include "reducer/transactions.h"

namespace bucketred {

void Transactions::run(c10::function_ref<void()> attempt, bool trains) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point began = Clock::now();
  std::exception_ptr agreed;
  for (bool stands = false; !stands;) {
    if (trains) check_quorum();
    agreed = nullptr;
    try {
      if (!is_connected_) connect();
      relay_->check();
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
      agreements_.notices.reset();  // Their thread uses the generation's channel.
      relay_->check_not_interrupted();
      const std::chrono::duration<double> waited = Clock::now() - began;
      const Membership::Verdict verdict = membership_->recover(error.what(), waited.count());
      shortage_ = verdict.shortage;
      if (!(stands = verdict.stands)) undo();
    }
  }
  membership_->commit();
  for (auto& [id, wrapper] : agreements_.wrappers) wrapper.reducer->commit();
  relay_->clean_up();
  if (agreed) std::rethrow_exception(agreed);
}

void Transactions::check_quorum() const {
  if (!shortage_.empty()) throw Error(Error::Kind::too_few, shortage_);
}

void Transactions::vote() {
  membership_->hold();
  uint64_t vote[] = {1};
  relay_->channel().all_reduce_or({"the vote that ends a call"}, vote);
}

void Transactions::undo() {
  relay_->drop();  // First, so that no rank trusts what it reads of this one's from now on.
  for (auto& [id, wrapper] : agreements_.wrappers) wrapper.reducer->undo();
  is_connected_ = false;
}

// A deleted wrapper may have left some ranks and not others, and a replacement has all that its
// script has made. So those that are not open on all ranks leave now.
void Transactions::connect() {
  relay_->follow(membership_->connect());
  is_connected_ = true;
  auto [wrappers, schedule, notices, next_id] = agreements_;
  const auto word = [](WrapperId id) { return " " + std::to_string(id) + ","; };
  std::string mine = std::to_string(next_id);
  for (const auto& [id, wrapper] : wrappers) mine += wrapper.reducer->is_closed() ? "" : word(id);
  for (const Answer& answer :
       all_gather_bytes(relay_->channel(), {"the start of a new generation"}, mine)) {
    next_id = std::max(next_id, static_cast<WrapperId>(std::stoul(answer.text)));
    std::erase_if(wrappers, [&](const auto& pair) {
      const bool leaves = answer.text.find(word(pair.first)) == std::string::npos;
      if (leaves) pair.second.reducer->close();
      return leaves;
    });
  }
  schedule = {};
  for (const auto& [id, wrapper] : wrappers) schedule.add(id);
}

}  // namespace bucketred
