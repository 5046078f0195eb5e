// A group's wrappers, its lock and its state.
#include "reducer/group.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <thread>

#include "reducer/neighbours.h"

namespace bucketred {

using autograd::BackwardEndHook;
using autograd::OutputHooks;
using autograd::Task;

namespace {

std::atomic<uint64_t> groups_made = 0;
constexpr uint64_t kEndsLast = uint64_t{1} << 63;

}  // namespace

Group::Group(std::unique_ptr<Transport> transport, std::unique_ptr<Process> process, bool ends_last)
    : number_(groups_made++ | (ends_last ? kEndsLast : 0)),
      process_id_(getpid()),
      process_(std::move(process)),
      transport_(std::move(transport)),
      overlap_(wrappers_, courier_, *process_),
      turns_({courier_, [this] { return shared_memory_ ? shared_memory_ : transport_; },
              [this] { return process_->foreign_collectives(); },
              [this] { return overlap_.allows_shards(); },
              [this] { return overlap_.has_neighbour(); }}) {}

Group::Group(std::unique_ptr<Membership> membership, std::unique_ptr<Process> process)
    : Group(nullptr, std::move(process), /*ends_last=*/false) {
  transactions_.emplace(std::move(membership),
                        Transactions::Agreements{wrappers_, schedule_, notices_, next_id_});
  transport_ = transactions_->transport();
}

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
  while (const std::shared_ptr<BackwardEndHook> watch = watch_) {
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
// of memory or of ranks, is thrown by all ranks alike. After any other error this rank is out of
// step, and hangs up so that the others do not wait for it.
void Group::while_busy(c10::function_ref<void()> action, bool trains,
                       c10::function_ref<void(const std::exception&)> make_room) {
  check_not_forked();
  state_ = State::busy;
  if (!rank_status_->is_at_work()) rank_status_->go(Place::call);
  const auto done = c10::make_scope_exit([&] { become_idle(); });
  const c10::InferenceMode normal_tensors(false);
  const c10::NoGradGuard no_grad;
  try {
    try {
      turns_.stand_for_collective();
    } catch (const c10::OutOfMemoryError& error) {
      // Another rank waits for this one's slices of a unit.
      if (!make_room) throw;
      make_room(error);
      turns_.stand_for_collective();
    }
    transactions_ ? transactions_->run(action, trains) : action();
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::too_few) {
      for (auto& [id, wrapper] : wrappers_) {
        if (wrapper.in_round) wrapper.reducer->abandon();
        wrapper.reducer->clear_gradients();
      }
    } else if (!error.is_agreed()) {
      break_off(error.what());
    }
    throw;
  } catch (const std::exception& error) {
    break_off(std::string("This rank left its group after an error in a round: ") + error.what());
    monitor::interrupts::rethrow();
    throw;
  }
}

void Group::report_to(std::shared_ptr<monitor::RankStatus> rank_status) {
  const Lock lock(mutex_);
  rank_status_ = std::move(rank_status);
}

void Group::share_memory(SharedMemory memory) {
  const Lock lock = lock_for_user("bucketred.DDP(...)");
  while_busy([&] { shared_memory_ = make_shm_transport(std::move(memory), transport_); });
}

WrapperId Group::add(std::unique_ptr<Owner> owner, Options options, Route route) {
  const Lock lock = lock_for_user("bucketred.DDP(...)");
  users_thread_ = std::this_thread::get_id();
  const WrapperId id = next_id_++;
  const std::weak_ptr<Group> weak = weak_from_this();
  Wrapper added;
  added.output_hooks = std::make_shared<OutputHooks>([weak, id](OutputHooks::Forward forward) {
    if (const auto group = weak.lock()) group->on_output_hook(id, forward);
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
  if (!(number_ & kEndsLast)) neighbours::add(number_, weak, added.output_hooks);
  wrappers_.emplace(id, std::move(added));
  schedule_.add(id);
  for (auto& [other, wrapper] : wrappers_) wrapper.is_watched = false;
  come_to_rest();
  voided_ = Voided::no;
  try {
    wrappers_.at(id).reducer->notify_owner(Owner::Event::values_synced);
  } catch (...) {
    close(id);
    throw;
  }
  return id;
}

std::vector<Answer> Group::all_gather_bytes(const std::string& call, const std::string& answer) {
  const auto ask = [&] {
    return all_gather_bytes_by_label(channel(), {call, /*stands_alone=*/true}, answer);
  };
  if (const Lock lock(mutex_); join_sync_state_ == JoinSync::under_way) return ask();
  const Lock lock = lock_for_user(call.c_str());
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

std::shared_ptr<OutputHooks> Group::output_hooks(WrapperId id) {
  const Lock lock(mutex_);
  const Wrapper* wrapper = find(id);
  return wrapper ? wrapper->output_hooks : nullptr;
}

Stats Group::stats(WrapperId id, bool detail) {
  Lock lock(mutex_);
  await_abort(lock);
  const auto found = wrappers_.find(id);
  return found == wrappers_.end() ? Stats() : found->second.reducer->stats(detail);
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

void Group::set_rider(WrapperId id, Section::Rider rider) {
  const Lock lock(mutex_);
  if (Wrapper* wrapper = find(id)) wrapper->rider = rider;
}

Section::Rider Group::merged_rider(WrapperId id) {
  const Lock lock(mutex_);
  const Wrapper* wrapper = find(id);
  return wrapper ? wrapper->merged_rider : Section::Rider{};
}

void Group::anticipate(WrapperId id, const std::string& place,
                       const std::vector<at::Tensor>& parameters) {
  const Lock lock(mutex_);
  if (Wrapper* wrapper = find(id)) wrapper->reducer->inventory().anticipate(place, parameters);
}

bool Group::begin_forward(WrapperId id, bool trains) {
  Lock lock(mutex_);
  await_abort(lock);
  close_pending();
  voided_ = Voided::no;
  rank_status_->begin_forward();
  if (state_ == State::idle) users_thread_ = std::this_thread::get_id();
  Wrapper* wrapper = find(id);
  if (wrapper && state_ == State::idle && c10::GradMode::is_enabled()) {
    // Inside join(), a rank may skip what it likes.
    wrapper->forwards.begin(autograd::next_node_number(),
                            trains && !wrapper->output_hooks->no_sync && !join_sync_);
  }
  return wrapper != nullptr;
}

Voided Group::take_voided() {
  Lock lock(mutex_);
  await_abort(lock);
  return std::exchange(voided_, Voided::no);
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
  Engine& policy = require(id, "it").reducer->policy();
  while_busy([&] { policy.resume(habits); });
}

// All ranks are at one point, where the devices may have changed.
void Group::come_to_rest() {
  if (needs_notices(wrappers_)) foreign::listen(before_foreign);
  overlap_.come_to_rest();
}

void Group::set_watch(std::shared_ptr<BackwardEndHook> watch) {
  watch_ = watch;
  const std::lock_guard guard(shown_watch_mutex_);
  shown_watch_.swap(watch);
}

void Group::become_idle() {
  for (auto& [id, wrapper] : wrappers_) {
    wrapper.part = Wrapper::Part::untouched;
    wrapper.in_round = wrapper.has_entered = wrapper.surveyed = false;
  }
  has_round_ = false;
  notices_.reset();
  set_watch(nullptr);
  self_.reset();  // Whoever called in holds the group too.
  overlap_.end_backward();
  join_sync_state_ = JoinSync::due;
  attendance_ = {};
  rank_status_->come_to_rest();
  if (state_ != State::broken) state_ = State::idle;
  close_pending();
}

// Closing the communicators is what tells the ranks that wait for this one.
void Group::break_off(const std::string& reason) {
  if (state_ == State::broken) return;
  state_ = State::busy;
  why_broken_ = reason;
  transport_->abort();
  monitor::interrupts::run_handlers();  // Or one might raise in the Python that the rest calls.
  notices_.reset();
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
