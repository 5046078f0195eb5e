#include "shard/turns.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include "autograd/compat.h"

namespace bucketred {
namespace {

constexpr char kServe[] =
    "On this back end, a rank serves its slices of the weights only inside the model's forward, "
    "inside backward, and at the end of `with model.serving():`. Enter that context on every rank, "
    "around whatever reads weights on some ranks only or a different number of times, such as "
    "generate() or state_dict().";

}  // namespace

// It is used under the group's lock, or destroyed with its unshard cache, which has closed the
// shelf.
class Turns::UnitTable::PendingGather final : public Delivery {
 public:
  PendingGather(Turns& turns, const Unit& unit, PendingGather** place)
      : turns_(turns), unit_(unit), place_(place) {
    if (place_) *place_ = this;
  }

  ~PendingGather() override {
    if (place_) *place_ = nullptr;
    try {
      if (flight_) wait();
    } catch (const std::exception&) {
      // The next turn finds that rank, or the device, lost too.
    }
  }

  // If it throws no PeerLost, it has sent nothing.
  void launch(Transport& transport) {
    all_ = transport.allocate(unit_.ranks() * unit_.shares.share, unit_.type, unit_.device);
    mine_ = unit_.share;
    if (mine_.device() != unit_.device || !transport.can_use(mine_)) {
      mine_ = all_.narrow(0, unit_.rank * unit_.shares.share, unit_.shares.share);
      mine_.copy_(unit_.share, /*non_blocking=*/true);
    }
    flight_ = transport.all_gather(mine_, all_);
    if (place_) *std::exchange(place_, nullptr) = nullptr;
  }

  at::Tensor land() override {
    for (turns_.waits_ += !flight_; !flight_; turns_.complete(Stand::running)) {
      if (!turns_.posted_.valid()) turns_.post(Stand::running, /*runs_ahead=*/false);
    }
    wait();
    if (unit_.needs_no_unpacking()) return all_;
    at::Tensor whole = unit_.allocate(unit_.numel, unit_.device);
    unit_.unpack(all_, std::nullopt, whole);
    return whole;
  }

 private:
  // It holds up only the current stream, which need not be the one that launched.
  void wait() {
    std::exchange(flight_, std::nullopt)->wait();
    Streams::use(mine_);
    Streams::use(all_);
  }

  Turns& turns_;
  const Unit& unit_;
  PendingGather** place_;
  at::Tensor mine_, all_;
  std::optional<Work> flight_;
};

std::shared_ptr<Turns::UnitTable> Turns::add(Units units, Transport& transport,
                                             std::chrono::milliseconds patience) {
  std::vector<UnitTable::PendingGather*> waiting(units.size());
  shelves_.emplace_back(new UnitTable{std::move(units), transport, std::move(waiting)});
  forward_ = backward_ = {};
  completed_.reset();
  patience_ = patience;
  return shelves_.back();
}

std::unique_ptr<Delivery> Turns::order(UnitTable& shelf, size_t unit) {
  return std::make_unique<UnitTable::PendingGather>(*this, shelf.units[unit], &shelf.waiting[unit]);
}

// Also for a unit that is here: ranks that read alike must take the same turns, whatever they hold.
void Turns::pass(const Unit& unit) {
  if (std::exchange(last_read_, &unit) != &unit) take();
}

// Gradients cannot leave before all ranks are in the round, and must not pile up meanwhile.
void Turns::flush() {
  if (!context_.may_overlap()) return;
  take();
  awaits_round_ = true;
  const auto ended = c10::make_scope_exit([&] { awaits_round_ = false; });
  while (!completed_ || completed_->is_any_on_its_way()) {
    if (!posted_.valid()) post(Stand::end_of_serving, /*runs_ahead=*/false);
    complete(Stand::end_of_serving);
  }
}

void Turns::begin_forward() {
  forward_has_gradients_ = c10::GradMode::is_enabled();
  has_given_up_ = false;
  note_thread();
}

void Turns::begin_serving() {
  ++serving_;
  note_thread();
}

void Turns::note_thread() {
  const bool is_in_pass = forward_has_gradients_ || serving_ > 0;
  thread_ = is_in_pass ? std::this_thread::get_id() : std::thread::id();
}

bool Turns::is_this_threads_pass() const {
  const std::thread::id thread = thread_;
  return thread == std::this_thread::get_id() ||
         (thread != std::thread::id() && autograd::Task::current());
}

void Turns::stand_before(Rendezvous rendezvous) {
  const auto ended = c10::make_scope_exit([&] { rendezvous_ = {}; });
  is_careful_ |= current_pass() != nullptr;
  complete(Stand::before_foreign);
  rendezvous_ = rendezvous;
  do {
    post(Stand::before_foreign, /*runs_ahead=*/false);
    complete(Stand::before_foreign);
  } while (!completed_->is_released());
}

void Turns::end_forward() {
  const auto ended = c10::make_scope_exit([&] {
    forward_has_gradients_.reset();
    note_thread();
  });
  if (has_given_up_) return;
  end(forward_);
  stand(Stand::end_of_forward);
}

void Turns::end_serving() {
  const auto ended = c10::make_scope_exit([&] {
    --serving_;
    note_thread();
  });
  is_careful_ |= current_pass() != nullptr;  // A collective of the user's will follow.
  stand(Stand::end_of_serving);
}

void Turns::stand_for_collective() {
  if (!is_in_use()) return;
  end(backward_);
  stand(Stand::collective);
  size_t number = 0;
  const auto is_closed = [&](const auto&) { return !completed_->is_kept(number++); };
  if (std::erase_if(shelves_, is_closed) > 0) completed_.reset();
}

Turns::Pass* Turns::current_pass() {
  if (context_.courier.is_open()) return &backward_;
  return forward_has_gradients_ ? &forward_ : nullptr;
}

bool Turns::may_run_ahead() {
  Pass* pass = current_pass();
  if (!pass || is_careful_ || !context_.may_overlap()) return false;
  const uint64_t foreign = context_.foreign_collectives();
  is_careful_ = std::exchange(pass->foreign, foreign).value_or(foreign) != foreign;
  return pass->is_known && !is_careful_ && !context_.has_neighbour();
}

void Turns::end(Pass& pass) {
  if (const std::optional<uint64_t> before = std::exchange(pass.foreign, std::nullopt)) {
    is_careful_ |= context_.foreign_collectives() != *before;
    pass.is_known = true;
  }
}

bool Turns::is_patient(Stand stand) const {
  return stand == Stand::before_foreign || stand >= Stand::end_of_serving || serving_ > 0 ||
         autograd::Task::current() || forward_has_gradients_.value_or(c10::GradMode::is_enabled());
}

void Turns::take() {
  complete(Stand::running);
  const bool runs_ahead = may_run_ahead();
  post(Stand::running, runs_ahead);
  if (runs_ahead) return;
  ++waits_;
  complete(Stand::running);
}

void Turns::stand(Stand stand) {
  complete(stand);
  do {
    post(stand, /*runs_ahead=*/false);
    complete(stand);
  } while (completed_->least() < stand);
  passing_.reset();
  last_read_ = nullptr;
}

void Turns::post(Stand stand, bool runs_ahead) {
  launch_due();
  size_t units = 0;
  for (const auto& shelf : shelves_) units += shelf->units.size();
  Courier& courier = context_.courier;
  Turn turn(
      stand, courier.is_open(), shelves_.size(), units,
      courier.offer_in_turn(/*in_backward=*/stand != Stand::collective, context_.may_overlap()));
  turn.stand_before(rendezvous_);
  if (awaits_round_) turn.await_round();
  units = 0;
  for (size_t number = 0; number < shelves_.size(); ++number) {
    const UnitTable& shelf = *shelves_[number];
    if (shelf.is_open) turn.keep(number);
    for (const UnitTable::PendingGather* ticket : shelf.waiting) {
      if (ticket) turn.ask_for(units);
      ++units;
    }
  }
  const auto exchange = std::make_shared<std::packaged_task<Turn()>>(
      [turn = std::move(turn), owner = context_.channel_owner()]() mutable {
        turn.exchange(owner->channel());
        return std::move(turn);
      });
  posted_ = exchange->get_future();
  if (!runs_ahead && is_patient(stand)) return (*exchange)();
  if (!worker_) worker_ = std::make_unique<Worker>();
  worker_->post([exchange] { (*exchange)(); });
}

// A turn that it gives up on stays posted, and the others will match it with their next.
void Turns::complete(Stand stand) {
  if (!posted_.valid()) return;
  if (!is_patient(stand) && posted_.wait_for(patience_) != std::future_status::ready) {
    has_given_up_ = true;
    last_read_ = nullptr;
    throw Error(Error::Kind::usage,
                c10::str("No other rank has served this one's request for sharded weights in ",
                         std::chrono::duration<double>(patience_).count(), " s. ", kServe));
  }
  try {
    completed_ = posted_.get();
  } catch (const Error& error) {
    throw Error(error.kind(), c10::str(error.what(), " ", kServe));
  }
  launched_ = 0;
  launch_due();
}

// If there is no memory for a gather, the next call goes on from there.
void Turns::launch_due() {
  if (!completed_ || launched_ == kAll) return;
  const c10::InferenceMode normal_tensors(false);
  const c10::NoGradGuard no_grad;
  size_t base = 0;
  for (const auto& shelf : shelves_) {
    for (; launched_ < base + shelf->units.size(); ++launched_) {
      if (!completed_->is_asked_for(launched_)) continue;
      UnitTable::PendingGather* ticket = shelf->waiting[launched_ - base];
      if (!ticket) {
        passing_.reset();
        passing_.reset(
            ticket = new UnitTable::PendingGather(*this, shelf->units[launched_ - base], nullptr));
      }
      ticket->launch(shelf->transport);
    }
    base += shelf->units.size();
  }
  launched_ = kAll;
  if (completed_->are_all_in_round()) context_.courier.send_in_turn(completed_->requests());
}

// A turn that nobody matches must not hold up the end of the process.
void Turns::break_off() {
  if (worker_ && !worker_->becomes_idle(std::chrono::seconds(0))) worker_->abandon();
  worker_.reset();
  posted_ = {};
  passing_.reset();
  completed_.reset();
  shelves_.clear();
}

}  // namespace bucketred
