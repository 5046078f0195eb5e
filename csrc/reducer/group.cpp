#include "reducer/group.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <thread>

#include "zero/sharding.h"

namespace bucketred {

using autograd::Sinks;
using autograd::Task;
using autograd::Watch;
using Part = Wrapper::Part;

namespace {

std::atomic<uint64_t> groups_made = 0;

constexpr char kCannotCapture[] =
    "A round of gradient reduction cannot be captured in a CUDA graph, because the ranks "
    "settle it on the host. Capture submodules with torch.cuda.make_graphed_callables, or "
    "capture inside no_sync() and call reduce() after each replay.";

constexpr char kCannotCaptureShards[] =
    "The backward of a sharded model cannot be captured in a CUDA graph, because its gradients are "
    "freed as they leave. Capture submodules with torch.cuda.make_graphed_callables.";

bool is_synced(const Wrappers::value_type& pair) { return pair.second.part == Part::synced; }
bool is_in_round(const Wrappers::value_type& pair) { return pair.second.in_round; }

Sharding& sharding_of(Wrapper& wrapper) {
  return dynamic_cast<Sharding&>(wrapper.reducer->policy());
}

}  // namespace

Group::Group(std::unique_ptr<Transport> transport, std::unique_ptr<Process> process, bool ends_last)
    : number_(groups_made++ | uint64_t{ends_last} << 63),
      process_id_(getpid()),
      process_(std::move(process)),
      transport_(std::move(transport)),
      turns_({courier_, [this] { return shared_memory_ ? shared_memory_ : transport_; },
              [this] { return process_->foreign_collectives(); },
              [this] { return may_shards_overlap(); }}) {}

Group::Group(std::unique_ptr<Membership> membership, std::unique_ptr<Process> process)
    : Group(nullptr, std::move(process), /*ends_last=*/false) {
  transactions_.emplace(std::move(membership),
                        Transactions::Agreements{wrappers_, schedule_, next_id_});
  transport_ = transactions_->transport();
}

// Calls from the user.

Group::Lock Group::lock_for_user(const char* call) {
  Lock lock(mutex_);
  await_abort(lock);
  close_pending();
  if (state_ == State::broken) throw Error(Error::Kind::peer_lost, why_broken_);
  if (state_ != State::idle) {
    throw Error(Error::Kind::usage, std::string(call) +
                                        " cannot run during backward. Call it "
                                        "after backward() has returned.");
  }
  return lock;
}

// With CUDA, a failed backward may be torn down on the device's thread, racing the user's handler.
void Group::await_abort(Lock& lock) {
  if (Task::current()) return;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  while (const std::shared_ptr<Watch> watch = watch_) {
    if (watch->is_running()) return;
    // A watch that has not reported by now has lost its backward between two threads.
    if (std::chrono::steady_clock::now() > deadline) return on_backward_end(*watch, "");
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    lock.lock();
  }
}

bool Group::is_broken() {
  const Lock lock(mutex_);
  return state_ == State::broken;
}

void Group::await_abort() {
  Lock lock(mutex_);
  await_abort(lock);
}

// A forked child would speak as the rank that it was forked from.
void Group::check_not_forked() const {
  if (getpid() == process_id_) return;
  throw Error(Error::Kind::usage,
              "This process is a fork of a rank, and cannot take part in its rounds. Run its "
              "backward inside no_sync(), or on a copy of the module.");
}

// Runs a collective action, and again after a loss if the group goes on. Only a mismatch, or a lack
// of ranks, is thrown by all ranks alike. After any other error this rank is out of step, and hangs
// up so that the others do not wait for it.
template <typename Action>
void Group::while_busy(const Action& action, bool trains) {
  check_not_forked();
  state_ = State::busy;
  const auto done = c10::make_scope_exit([&] { become_idle(); });
  const c10::InferenceMode normal_tensors(false);
  const c10::NoGradGuard no_grad;
  try {
    turns_.stand_for_collective();
    transactions_ ? transactions_->run(action, trains) : action();
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::too_few) {
      for (auto& [id, wrapper] : wrappers_) {
        if (wrapper.in_round) wrapper.reducer->abandon();
        wrapper.reducer->clear_gradients();
      }
    } else if (error.kind() != Error::Kind::mismatch) {
      break_off(error.what());
    }
    throw;
  } catch (const std::exception& error) {
    break_off(std::string("This rank left its group after an error in a round: ") + error.what());
    throw;
  }
}

void Group::share_memory(SharedMemory memory) {
  const Lock lock = lock_for_user("bucketred.DDP(...)");
  while_busy([&] { shared_memory_ = make_shm_transport(std::move(memory), transport_); });
}

WrapperId Group::add(std::unique_ptr<Owner> owner, Options options, Route route) {
  const Lock lock = lock_for_user("bucketred.DDP(...)");
  const WrapperId id = next_id_++;
  const std::weak_ptr<Group> weak = weak_from_this();
  Wrapper added;
  added.sinks = std::make_shared<Sinks>([weak, id](Sinks::Forward forward) {
    if (const auto group = weak.lock()) group->on_sink(id, forward);
  });
  const auto on_arrival = [weak, id](Slot& slot, const at::Tensor& incoming) {
    if (const auto group = weak.lock()) group->on_arrival(id, slot, incoming);
  };
  TORCH_CHECK(shared_memory_ || !options.shared_memory, "The group has no shared memory.");
  Transport& transport = options.shared_memory ? *shared_memory_ : *transport_;
  options.can_undo = transactions_.has_value();
  added.reducer = std::make_unique<Reducer>(std::move(owner), std::move(options), transport,
                                            courier_, attendance_, on_arrival);
  added.reducer->inventory().set_route(route);
  while_busy([&] {
    // It may refer to the transport, which goes if this fails.
    auto failed = c10::make_scope_exit([&] {
      if (!transactions_) added.reducer.reset();
    });
    added.reducer->start();
    failed.release();
  });
  wrappers_.emplace(id, std::move(added));
  schedule_.add(id);
  for (auto& [other, wrapper] : wrappers_) wrapper.is_watched = false;
  if (shards_in_order()) foreign_at_rest_ = process_->foreign_collectives();
  voided_ = Voided::no;
  try {
    wrappers_.at(id).reducer->notify_owner(Owner::Event::values_synced);
  } catch (...) {
    close(id);
    throw;
  }
  return id;
}

std::vector<Answer> Group::poll(const std::string& answer) {
  const auto ask = [&] { return bucketred::poll(channel(), answer); };
  if (const Lock lock(mutex_); roll_call_state_ == RollCall::under_way) return ask();
  const Lock lock = lock_for_user("bucketred.DDP(...)");
  std::vector<Answer> answers;
  while_busy([&] { answers = ask(); });
  return answers;
}

void Group::sync_values(WrapperId id, int source) {
  const Lock lock = lock_for_user("join()");
  Reducer& reducer = *require(id, "join()").reducer;
  while_busy([&] { reducer.sync_values(source); });
  if (find(id)) reducer.notify_owner(Owner::Event::values_synced);
}

// It must not wait for the lock: the holder may be waiting for a comm hook's callback, on whose
// thread the collector has just run.
void Group::close(WrapperId id) {
  {
    const std::lock_guard guard(closing_mutex_);
    closing_.push_back(id);
  }
  if (const Lock lock(mutex_, std::try_to_lock); lock) close_pending();
}

void Group::close_pending() {
  if (state_ == State::in_backward || state_ == State::busy) return;
  std::unique_lock guard(closing_mutex_);
  const std::vector<WrapperId> ids = std::exchange(closing_, {});
  guard.unlock();
  for (WrapperId id : ids) {
    if (Wrapper* wrapper = find(id)) wrapper->reducer->close();
  }
}

Wrapper& Group::require(WrapperId id, const char* call) {
  if (Wrapper* wrapper = find(id)) return *wrapper;
  throw Error(Error::Kind::usage,
              std::string("This bucketred.DDP no longer reduces: its module was wrapped again, or "
                          "another rank deleted it. Call ") +
                  call + " on the current wrapper.");
}

Wrapper* Group::find(WrapperId id) {
  const auto found = wrappers_.find(id);
  return found == wrappers_.end() || found->second.reducer->is_closed() ? nullptr : &found->second;
}

std::shared_ptr<Sinks> Group::sinks(WrapperId id) {
  const Lock lock(mutex_);
  const Wrapper* wrapper = find(id);
  return wrapper ? wrapper->sinks : nullptr;
}

Stats Group::stats(WrapperId id) {
  Lock lock(mutex_);
  await_abort(lock);
  const auto found = wrappers_.find(id);
  return found == wrappers_.end() ? Stats() : found->second.reducer->stats();
}

std::vector<std::string> Group::last_arrived(WrapperId id) {
  const Lock lock = lock_for_user("_get_local_used_map()");
  std::vector<std::string> names;
  for (const auto& slot : require(id, "it").reducer->inventory().slots()) {
    if (slot->had_arrived) names.push_back(slot->name());
  }
  return names;
}

void Group::set_route(WrapperId id, Route route) {
  const Lock lock = lock_for_user("register_comm_hook()");
  require(id, "register_comm_hook()").reducer->inventory().set_route(route);
}

void Group::anticipate(WrapperId id, const std::string& place,
                       const std::vector<at::Tensor>& parameters) {
  const Lock lock(mutex_);
  if (Wrapper* wrapper = find(id)) wrapper->reducer->inventory().anticipate(place, parameters);
}

bool Group::begin_forward(WrapperId id) {
  Lock lock(mutex_);
  await_abort(lock);
  close_pending();
  voided_ = Voided::no;
  return find(id) != nullptr;
}

Voided Group::take_voided() {
  Lock lock(mutex_);
  await_abort(lock);
  return std::exchange(voided_, Voided::no);
}

void Group::reduce(WrapperId id) {
  const Lock lock = lock_for_user("reduce()");
  Wrapper& wrapper = require(id, "reduce()");
  if (wrapper.reducer->is_on_device() && process_->is_capturing()) {
    throw Error(Error::Kind::usage, kCannotCapture);
  }
  wrapper.enlist();
  run_rounds(std::nullopt);
}

void Group::abort_step(WrapperId id, Failure::Cause cause) {
  const Lock lock = lock_for_user("abort_step()");
  if (Wrapper* wrapper = find(id)) wrapper->enlist();
  run_rounds(Failure{cause, ""});
  if (cause == Failure::Cause::user) voided_ = Voided::no;
}

void Group::assemble(WrapperId id) {
  const Lock lock = lock_for_user("A checkpoint, or a sharded optimizer's step,");
  Wrapper& wrapper = require(id, "it");
  if (roll_call_) {
    throw Error(Error::Kind::usage,
                "A checkpoint, or a sharded optimizer's step, needs all ranks, and inside join() "
                "some may have left the loop. Move it out of that context.");
  }
  if (wrapper.reducer->options().stage == 0) return run_rounds(std::nullopt, Progress::apart);
  if (wrapper.reducer->needs_round()) wrapper.enlist();
  run_rounds(std::nullopt, Progress::stepping);
}

bool Group::pass_boundary(bool knocked) {
  const Lock lock = lock_for_user("steps()");
  return run_round(std::nullopt, Progress::between, knocked).knocked;
}

bool Group::is_accumulating() {
  const Lock lock(mutex_);
  return std::ranges::any_of(wrappers_, [](const auto& pair) {
    return std::ranges::any_of(pair.second.reducer->inventory().slots(), [](const auto& slot) {
      return slot->has_arrived && slot->grad().defined();
    });
  });
}

std::vector<int64_t> Group::habits(WrapperId id) {
  const Lock lock = lock_for_user("bucketred.save()");
  return require(id, "it").reducer->policy().habits();
}

void Group::resume(WrapperId id, std::vector<int64_t> habits) {
  const Lock lock = lock_for_user("bucketred.load()");
  Policy& policy = require(id, "it").reducer->policy();
  while_busy([&] { policy.resume(habits); });
}

std::vector<std::shared_ptr<Shard>> Group::shards(WrapperId id) {
  const Lock lock(mutex_);
  return sharding_of(require(id, "it")).lane().shards;
}

void Group::update(WrapperId id, const std::vector<std::shared_ptr<Shard>>& shards,
                   const StepSlices& step) {
  const Lock lock = lock_for_user("optimizer.step()");
  const Lane& lane = sharding_of(require(id, "it")).lane();
  while_busy([&] { update_weights(shards, lane, step); });
}

void Group::broadcast(WrapperId id, const at::Tensor& flat, int source) {
  const Lock lock = lock_for_user("Writing sharded weights");
  const Lane& lane = sharding_of(require(id, "it")).lane();
  while_busy([&] { broadcast_weights(flat, source, lane); });
}

std::shared_ptr<Turns::Shelf> Group::add_shelf(WrapperId id, Units units,
                                               std::chrono::milliseconds patience) {
  const Lock lock = lock_for_user("bucketred.shard(...)");
  Wrapper& wrapper = require(id, "it");
  std::shared_ptr<Turns::Shelf> shelf;
  while_busy([&] {
    shelf = turns_.add(std::move(units), sharding_of(wrapper).lane().transport, patience);
  });
  return shelf;
}

bool Group::is_ordered(WrapperId id) {
  const Lock lock(mutex_);
  return require(id, "it").reducer->is_ordered();
}

void Group::with_turns(c10::function_ref<void(Turns&)> action) {
  check_not_forked();
  Lock lock(mutex_);
  await_abort(lock);
  if (state_ == State::broken) throw Error(Error::Kind::peer_lost, why_broken_);
  if (state_ == State::busy) {
    throw Error(Error::Kind::usage,
                "On this back end, sharded weights cannot be gathered inside a comm hook. Read "
                "them before backward or after it.");
  }
  try {
    action(turns_);
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::peer_lost) break_off(error.what());
    throw;
  }
}

void Group::set_roll_call(std::function<Attendance()> roll_call) {
  const Lock lock(mutex_);
  if (roll_call && turns_.is_in_use()) {
    throw Error(Error::Kind::usage,
                "On this back end, a rank that has joined could not serve the weights of the stage "
                "3 model on the same process group. In place of join(), let a rank that has no "
                "batch call model.reduce().");
  }
  roll_call_ = std::move(roll_call);
}

void Group::serve(Attendance attendance) {
  const Lock lock = lock_for_user("join()");
  for (const auto& [id, wrapper] : wrappers_) wrapper.reducer->clear_gradients();
  attendance_ = attendance;
  roll_call_state_ = RollCall::passed;
  run_round(std::nullopt, Progress::final);
}

// Calls from autograd.

template <typename Action>
void Group::as_hook(const Action& action) {
  const Lock lock(mutex_);
  try {
    action();
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::peer_lost) break_off(error.what());
    process_->raise(error);
  }
}

void Group::on_arrival(WrapperId id, Slot& slot, const at::Tensor& incoming) {
  as_hook([&] {
    Wrapper* wrapper = find(id);
    const std::optional<Task> task = Task::current();
    if (!wrapper || !task) return;
    if (!enter(*wrapper, *task, std::nullopt)) {
      return wrapper->reducer->arrive_locally(slot, incoming);
    }
    wrapper->reducer->arrive(slot, incoming, !task->is_outermost());
    advance(*wrapper, slot);
    if (courier_.is_full()) flush();
  });
}

void Group::on_sink(WrapperId id, Sinks::Forward forward) {
  as_hook([&] {
    Wrapper* wrapper = find(id);
    const std::optional<Task> task = Task::current();
    if (!wrapper || !task) return;
    if (task->runs_whole_graph() || wrapper->reducer->will_accumulate(*task)) {
      enter(*wrapper, *task, forward);
    }
  });
}

// Returns whether the backward is a round for this wrapper.
bool Group::enter(Wrapper& wrapper, const Task& task, std::optional<Sinks::Forward> forward) {
  watch_backward(task);
  wrapper.last_event = ++events_;
  if (wrapper.part == Part::synced) return true;
  const bool is_first = wrapper.part == Part::untouched;
  wrapper.decide(*watch_, forward);
  if (wrapper.in_round) return true;
  const bool is_round = wrapper.part == Part::synced || wrapper.reducer->policy().reduces_always();
  if ((is_first || is_round) && wrapper.reducer->is_on_device() && process_->is_capturing()) {
    wrapper.part = Part::local;  // Not even a failed round can run now.
    if (wrapper.reducer->options().stage > 0) throw Error(Error::Kind::usage, kCannotCaptureShards);
    if (is_round) throw Error(Error::Kind::usage, kCannotCapture);
    wrapper.reducer->pin_gradients();
  }
  if (!is_round) return false;
  const Part part = std::exchange(wrapper.part, Part::local);
  if (!call_roll(/*trains=*/true)) return false;
  wrapper.part = part;
  wrapper.in_round = wrapper.has_entered = true;
  begin_round(wrapper);
  return true;
}

void Group::watch_backward(const Task& task) {
  if (state_ == State::broken) throw Error(Error::Kind::peer_lost, why_broken_);
  if (watch_ && task.is_outermost() && watch_->belongs_to_another(task)) {
    if (watch_->is_running()) {
      throw Error(
          Error::Kind::usage,
          "Two threads run backward at once through wrappers of one process group, so "
          "their rounds have no order. Give each thread's model a process group of its own.");
    }
    on_backward_end(*std::shared_ptr(watch_), "");
  }
  if (!watch_) {
    watch_ = std::make_shared<Watch>(
        number_, [weak = weak_from_this()](const Watch& watch, std::optional<std::string> failure) {
          if (const auto group = weak.lock()) {
            group->as_hook([&] { group->on_backward_end(watch, std::move(failure)); });
          }
        });
    self_ = shared_from_this();
    state_ = State::in_backward;
  }
  watch_->follow(task);
}

void Group::begin_round(Wrapper& wrapper) {
  Reducer& reducer = *wrapper.reducer;
  turns_.is_in_use() ? courier_.open() : courier_.announce(channel());
  reducer.begin_round();
  if (reducer.inventory().has_sharded()) watch_->go_last();
  if (courier_.has_lanes() && !is_talkative_ && !all_at_start_) {
    all_at_start_ = process_->all_collectives();
  }
  if (reducer.is_ordered() && !crowded_ && !foreign_at_start_) {
    foreign_at_start_ = process_->foreign_collectives();
  }
}

// Where collectives are ordered, a bucket that left during backward could be queued ahead of a
// user's collective on one rank and behind it on another, and both would wait for ever.
bool Group::may_overlap(const Reducer& reducer) const {
  // The courier's launches fall at other points of backward on each rank, so these follow them all.
  if (!reducer.options().overlap || courier_.has_lanes()) return false;
  if (!reducer.is_ordered()) return true;
  // A rank that has joined launches only after the ledger, which a device sync here would hold up.
  if (attendance_.buffer_source) return false;
  return !crowded_ && !transport_->has_company() && !communicates();
}

Foreign Group::count_foreign() const {
  if (!foreign_at_start_ && !shards_in_order()) return {};
  const uint64_t now = process_->foreign_collectives();
  return {now - foreign_at_start_.value_or(now), now - foreign_at_rest_};
}

bool Group::shards_in_order() const {
  return std::ranges::any_of(wrappers_, [](const auto& pair) {
    return pair.second.reducer->options().stage > 0 && pair.second.reducer->is_ordered();
  });
}

bool Group::may_shards_overlap() const {
  return std::ranges::all_of(wrappers_, [](const auto& pair) {
    const Options& options = pair.second.reducer->options();
    return options.stage == 0 || options.overlap;
  });
}

bool Group::communicates() const {
  return std::ranges::any_of(
      wrappers_, [](const auto& pair) { return pair.second.reducer->inventory().communicates(); });
}

// The same rules, but that sharding cannot afford to hold all gradients until the end of backward.
void Group::flush() {
  if (turns_.is_in_use()) return turns_.flush();
  const bool is_watched = std::ranges::all_of(wrappers_, [](const auto& pair) {
    return pair.second.reducer->options().stage == 0 || pair.second.is_watched;
  });
  const bool has_company = transport_->has_company();
  Courier::Traffic traffic{Courier::Pace::free, has_company || is_talkative_ || !is_watched};
  if (!may_shards_overlap() || (shards_in_order() && has_company)) {
    traffic.pace = Courier::Pace::at_end;
  } else if (shards_in_order() && (!is_watched || crowded_ || communicates())) {
    traffic.pace = Courier::Pace::lock_step;
    traffic.foreign = count_foreign().since_last_round;
  }
  courier_.flush(channel(), traffic);
}

void Group::advance(Wrapper& wrapper, const Slot& arrived) {
  if (!wrapper.surveyed) {
    const std::optional<Task> outermost = watch_->outermost();
    if (!outermost) return;
    wrapper.surveyed = true;
    wrapper.reducer->policy().survey(*outermost);
  }
  if (!wrapper.reducer->policy().pack_ready(arrived)) return;
  launch_as_predicted(wrappers_, schedule_, [&](Reducer& reducer) {
    return may_overlap(reducer) && reducer.policy().launch_packed();
  });
}

void Group::on_backward_end(const Watch& watch, std::optional<std::string> failure) {
  if (&watch != watch_.get()) return;
  for (auto& [id, wrapper] : wrappers_) wrapper.decide_finally(watch);
  if (std::ranges::none_of(wrappers_, is_in_round)) return become_idle();
  run_rounds(failure ? std::optional(Failure{Failure::Cause::backward, *failure}) : std::nullopt,
             std::ranges::any_of(wrappers_, is_synced) ? Progress::final : Progress::accumulating);
}

// Rounds.

// Returns false if it has thrown before, for the same backward.
bool Group::call_roll(bool trains) {
  if (roll_call_state_ == RollCall::due) {
    roll_call_state_ = RollCall::under_way;
    try {
      check_not_forked();
      if (transactions_ && trains) transactions_->check_quorum();
      if (roll_call_) attendance_ = roll_call_();
    } catch (...) {
      roll_call_state_ = RollCall::refused;
      throw;
    }
    roll_call_state_ = RollCall::passed;
  }
  return roll_call_state_ != RollCall::refused;
}

void Group::run_rounds(std::optional<Failure> failure, Progress progress) {
  // A rank that is behind this one will run another.
  for (bool is_ahead = true; is_ahead;) {
    const RoundEnd::Outcome outcome = run_round(std::exchange(failure, std::nullopt), progress);
    is_ahead =
        outcome.voided == Voided::no && outcome.least < std::min(progress, Progress::stepping);
  }
}

RoundEnd::Outcome Group::run_round(std::optional<Failure> failure, Progress progress,
                                   bool knocked) {
  const bool trains = progress < Progress::apart;
  RoundEnd::Outcome outcome;
  outcome.least = progress;
  auto not_run = c10::make_scope_exit([&] { become_idle(); });
  if (!call_roll(trains)) return outcome;
  not_run.release();
  if (turns_.is_in_use()) {  // The ranks that are still in backward send gradients in their turns.
    courier_.open();
    if (failure) courier_.void_round();
  }
  std::exception_ptr own_error;
  const auto attempt = [&] {
    is_talkative_ |= all_at_start_ && process_->all_collectives() != *all_at_start_;
    RoundEnd end(wrappers_, schedule_, courier_, channel());
    const auto for_next_attempt = c10::make_scope_exit([&] {
      failure = end.failure();
      if (end.own_error()) own_error = end.own_error();
    });
    Foreign foreign = count_foreign();
    foreign.in_earlier_backward = crowded_;
    outcome = end.run(failure, progress, foreign, knocked);
  };
  while_busy(attempt, trains);
  if (!outcome.error) outcome.error = own_error;
  crowded_ |= outcome.crowded;
  voided_ = outcome.voided;
  const bool is_void = outcome.voided != Voided::no;
  if (shards_in_order()) foreign_at_rest_ = process_->foreign_collectives();
  if (!is_void) run_hooks(outcome.touched);
  for (WrapperId id : outcome.touched) {
    const auto event = is_void ? Owner::Event::round_voided : Owner::Event::round_completed;
    if (Wrapper* wrapper = find(id)) wrapper->reducer->notify_owner(event);
  }
  if (outcome.error) std::rethrow_exception(outcome.error);
  return outcome;
}

// Busy, so that no wrapper is closed meanwhile. An error here is the hook's own, and breaks
// nothing.
void Group::run_hooks(const std::vector<WrapperId>& ids) {
  state_ = State::busy;
  const auto done = c10::make_scope_exit([&] { become_idle(); });
  const c10::InferenceMode normal_tensors(false);
  const c10::NoGradGuard no_grad;
  for (WrapperId id : ids) {
    if (Wrapper* wrapper = find(id)) wrapper->reducer->run_hook();
  }
}

void Group::become_idle() {
  for (auto& [id, wrapper] : wrappers_) {
    wrapper.part = Part::untouched;
    wrapper.in_round = wrapper.has_entered = wrapper.surveyed = false;
  }
  watch_.reset();
  self_.reset();  // Whoever called in holds the group too.
  foreign_at_start_ = all_at_start_ = std::nullopt;
  roll_call_state_ = RollCall::due;
  attendance_ = {};
  if (state_ != State::broken) state_ = State::idle;
  close_pending();
}

// Closing the communicators is what tells the ranks that wait for this one.
void Group::break_off(const std::string& reason) {
  if (state_ == State::broken) return;
  state_ = State::busy;
  why_broken_ = reason;
  transport_->hang_up();
  turns_.break_off();
  courier_.break_off();
  for (auto& [id, wrapper] : wrappers_) wrapper.reducer->break_off();
  shared_memory_.reset();
  transport_.reset();
  transactions_.reset();
  state_ = State::broken;
  become_idle();
}

}  // namespace bucketred
