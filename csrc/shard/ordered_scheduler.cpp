#include "shard/ordered_scheduler.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include "autograd/compat.h"

namespace bucketred {
namespace {

constexpr char kServe[] =
    "On this back end, a rank serves the forward of another only inside the model's forward, "
    "inside backward, and at the end of `with model.serving():`. Enter that context on every rank, "
    "around whatever runs the model on some ranks only or a different number of times, such as "
    "generate().";

}  // namespace

// It is used under the group's lock, or destroyed with its UnshardCache, which has closed the
// table.
class OrderedScheduler::PendingGather final : public UnshardHandle {
 public:
  PendingGather(OrderedScheduler& scheduler, UnitTable& table, size_t number, bool is_own)
      : scheduler_(scheduler),
        table_(table),
        number_(number),
        unit_(table.units[number]),
        place_(is_own ? &table.waiting[number] : nullptr) {
    if (place_) *place_ = this;
  }

  ~PendingGather() override {
    if (place_) *place_ = nullptr;
    try {
      if (work_) wait();
    } catch (const std::exception&) {
      // The next negotiation finds that rank, or the device, lost too.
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
    work_ = transport.all_gather(mine_, all_);
    if (place_) *std::exchange(place_, nullptr) = nullptr;
  }

  at::Tensor get() override {
    if (!work_ && scheduler_.is_alone(table_) && !work_) {  // Finding that out may launch it.
      all_ = table_.client->fetch(unit_, number_);
      ++scheduler_.lone_gathers_;
    } else {
      for (scheduler_.waits_ += !work_; !work_; scheduler_.complete(Barrier::none)) {
        if (!scheduler_.posted_.valid()) scheduler_.post(Barrier::none);
      }
      wait();
    }
    if (unit_.needs_no_unpacking()) return all_;
    at::Tensor whole = unit_.allocate(unit_.numel, unit_.device);
    unit_.unpack(all_, std::nullopt, whole);
    return whole;
  }

 private:
  // It holds up only the current stream, which need not be the one that launched.
  void wait() {
    std::exchange(work_, std::nullopt)->wait();
    Streams::use(mine_);
    Streams::use(all_);
  }

  OrderedScheduler& scheduler_;
  UnitTable& table_;
  const size_t number_;
  const Unit& unit_;
  PendingGather** place_;
  at::Tensor mine_, all_;
  std::optional<Work> work_;
};

std::shared_ptr<OrderedScheduler::UnitTable> OrderedScheduler::add(
    Units units, Transport& transport, std::chrono::milliseconds patience,
    std::shared_ptr<ShareClient> client) {
  std::vector<PendingGather*> waiting(units.size());
  tables_.emplace_back(
      new UnitTable{std::move(units), transport, std::move(client), std::move(waiting)});
  forward_ = backward_ = {};
  completed_.reset();
  patience_ = patience;
  return tables_.back();
}

std::unique_ptr<UnshardHandle> OrderedScheduler::order(UnitTable& table, size_t unit) {
  return std::make_unique<PendingGather>(*this, table, unit, /*is_own=*/true);
}

// Also for a unit that is here: ranks that read alike must negotiate alike, whatever they hold.
void OrderedScheduler::before_read(UnitTable& table, size_t unit) {
  if (last_read_ == &table.units[unit] || is_alone(table)) return;
  last_read_ = &table.units[unit];
  negotiate();
}

// If not, the caller must negotiate. See [Note: reading alone].
bool OrderedScheduler::is_alone(UnitTable& table) {
  const bool is_in_step = current_pass() || autograd::Task::current() || table.is_being_written ||
                          (awaits_backward_ && c10::GradMode::is_enabled());
  if (!table.client || is_in_step || serving_ > 0) return false;
  // A forward that has given up has left one posted.
  if (posted_.valid() && posted_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
    return true;
  }
  complete(Barrier::none);
  launch_due();
  return !table.client->will_all_come(posts_ + 1);
}

void OrderedScheduler::set_turn(uint64_t number) {
  for (const auto& table : tables_) {
    if (table->client) table->client->own().set_turn(number);
  }
}

// Gradients cannot leave before all ranks are in the round, and must not pile up meanwhile.
void OrderedScheduler::flush() {
  if (!queue_.may_overlap()) return;
  negotiate();
  awaits_round_ = true;
  const auto ended = c10::make_scope_exit([&] { awaits_round_ = false; });
  while (!completed_ || completed_->is_any_on_its_way()) {
    if (!posted_.valid()) post(Barrier::end_of_serving);
    complete(Barrier::end_of_serving);
  }
}

void OrderedScheduler::begin_forward() {
  forward_has_gradients_ = c10::GradMode::is_enabled();
  awaits_backward_ |= *forward_has_gradients_;
  has_given_up_ = false;
  note_thread();
}

void OrderedScheduler::begin_serving() {
  ++serving_;
  note_thread();
}

void OrderedScheduler::note_thread() {
  const bool is_in_pass = forward_has_gradients_ || serving_ > 0;
  thread_ = is_in_pass ? std::this_thread::get_id() : std::thread::id();
}

bool OrderedScheduler::is_this_threads_pass() const {
  const std::thread::id thread = thread_;
  return thread == std::this_thread::get_id() ||
         (thread != std::thread::id() && autograd::Task::current());
}

void OrderedScheduler::before_foreign(Rendezvous rendezvous) {
  const auto ended = c10::make_scope_exit([&] { rendezvous_ = {}; });
  saw_foreign_ |= current_pass() != nullptr;
  complete(Barrier::before_foreign);
  rendezvous_ = rendezvous;
  do {
    post(Barrier::before_foreign);
    complete(Barrier::before_foreign);
  } while (!completed_->is_released());
}

void OrderedScheduler::end_forward() {
  const auto ended = c10::make_scope_exit([&] {
    forward_has_gradients_.reset();
    note_thread();
  });
  if (has_given_up_) return;
  end(forward_);
  wait_at(Barrier::end_of_forward);
}

void OrderedScheduler::end_serving() {
  const auto ended = c10::make_scope_exit([&] {
    --serving_;
    note_thread();
  });
  saw_foreign_ |= current_pass() != nullptr;  // A collective of the user's will follow.
  wait_at(Barrier::end_of_serving);
}

void OrderedScheduler::before_collective() {
  if (!is_in_use()) return;
  end(backward_);
  wait_at(Barrier::collective);
  awaits_backward_ = false;
  for (size_t number = 0; auto& table : tables_) {
    if (completed_->is_kept(number++)) continue;
    if (table->client) table->client->own().release();
    table.reset();
  }
  if (std::erase(tables_, nullptr) > 0) completed_.reset();
}

OrderedScheduler::Pass* OrderedScheduler::current_pass() {
  if (queue_.is_open()) return &backward_;
  return forward_has_gradients_ ? &forward_ : nullptr;
}

bool OrderedScheduler::may_run_ahead() {
  Pass* pass = current_pass();
  if (!pass || saw_foreign_ || !queue_.may_overlap()) return false;
  const uint64_t foreign = group_.process.count_foreign_ordered();
  saw_foreign_ = std::exchange(pass->foreign, foreign).value_or(foreign) != foreign;
  return pass->is_known && !saw_foreign_ && !group_.scheduler().has_other_group();
}

void OrderedScheduler::end(Pass& pass) {
  if (const std::optional<uint64_t> before = std::exchange(pass.foreign, std::nullopt)) {
    saw_foreign_ |= group_.process.count_foreign_ordered() != *before;
    pass.is_known = true;
  }
}

bool OrderedScheduler::waits_for_ever(Barrier barrier) const {
  return barrier == Barrier::before_foreign || barrier >= Barrier::end_of_serving || serving_ > 0 ||
         autograd::Task::current() || forward_has_gradients_.value_or(c10::GradMode::is_enabled());
}

void OrderedScheduler::negotiate() {
  complete(Barrier::none);
  const bool runs_ahead = may_run_ahead();
  post(Barrier::none, runs_ahead);
  if (runs_ahead) return;
  ++waits_;
  complete(Barrier::none);
}

void OrderedScheduler::wait_at(Barrier barrier) {
  complete(barrier);
  do {
    post(barrier);
    complete(barrier);
  } while (completed_->least() < barrier);
  for_others_.reset();
  last_read_ = nullptr;
}

void OrderedScheduler::post(Barrier barrier, bool runs_ahead) {
  launch_due();
  size_t units = 0;
  for (const auto& table : tables_) units += table->units.size();
  Negotiation negotiation(barrier, queue_.is_open(), tables_.size(), units,
                          queue_.make_requests(/*in_backward=*/barrier != Barrier::collective));
  negotiation.set_rendezvous(rendezvous_);
  if (awaits_round_) negotiation.await_round();
  units = 0;
  for (size_t number = 0; number < tables_.size(); ++number) {
    const UnitTable& table = *tables_[number];
    if (table.is_open) negotiation.keep(number);
    for (const PendingGather* pending : table.waiting) {
      if (pending) negotiation.ask_for(units);
      ++units;
    }
  }
  const auto exchange = std::make_shared<std::packaged_task<Negotiation()>>(
      [negotiation = std::move(negotiation), control = group_.mesh.control()]() mutable {
        negotiation.exchange(control->channel());
        return std::move(negotiation);
      });
  posted_ = exchange->get_future();
  set_turn(++posts_);
  if (!runs_ahead && waits_for_ever(barrier)) return (*exchange)();
  if (!worker_) worker_ = std::make_unique<Worker>();
  worker_->post([exchange] { (*exchange)(); });
}

// An exchange that it gives up on stays posted, and the others will match it with their next.
void OrderedScheduler::complete(Barrier barrier) {
  if (!posted_.valid()) return;
  if (!waits_for_ever(barrier) && posted_.wait_for(patience_) != std::future_status::ready) {
    has_given_up_ = true;
    set_turn(0);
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
void OrderedScheduler::launch_due() {
  if (!completed_ || launched_ == kAll) return;
  const c10::InferenceMode normal_tensors(false);
  const c10::NoGradGuard no_grad;
  size_t base = 0;
  for (const auto& table : tables_) {
    for (; launched_ < base + table->units.size(); ++launched_) {
      if (!completed_->is_asked_for(launched_)) continue;
      PendingGather* pending = table->waiting[launched_ - base];
      if (!pending) {
        for_others_.reset();
        for_others_.reset(pending =
                              new PendingGather(*this, *table, launched_ - base, /*is_own=*/false));
      }
      pending->launch(table->transport);
    }
    base += table->units.size();
  }
  launched_ = kAll;
  if (completed_->are_all_in_round()) queue_.launch_agreed(completed_->requests());
}

// An exchange that nobody matches must not hold up the end of the process.
void OrderedScheduler::break_off() {
  if (worker_ && !worker_->becomes_idle(std::chrono::seconds(0))) worker_->abandon();
  worker_.reset();
  posted_ = {};
  for_others_.reset();
  completed_.reset();
  tables_.clear();
}

}  // namespace bucketred
