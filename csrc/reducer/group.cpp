// A group's wrappers, its lock and its phase.
#include "reducer/group.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <thread>

#include "monitor/wait.h"

namespace bucketred {

using autograd::BackwardEndHook;
using autograd::OutputHooks;

static std::atomic<uint64_t> groups_made = 0;

Group::Group(Mesh mesh, std::unique_ptr<Membership> membership, ProcessCallbacks& process,
             bool ends_last)
    : ends_last_(ends_last),
      number_(groups_made++ | uint64_t{ends_last} << 63),
      process_id_(getpid()),
      state_(std::move(mesh), std::move(membership), process) {}

// With CUDA, a failed backward may be torn down on the device's thread, racing the user's handler.
Group::Locked Group::await_abort() {
  Locked locked = lock();
  if (autograd::Task::current()) return locked;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  while (const std::shared_ptr<BackwardEndHook> backward = backward_) {
    if (backward->is_running()) break;
    // A hook that has not reported by now has lost its backward between two threads.
    if (std::chrono::steady_clock::now() > deadline) {
      on_backward_end(*backward, "");
      break;
    }
    locked.lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    locked.lock.lock();
  }
  return locked;
}

Group::Locked Group::lock_idle(const char* call) {
  Locked locked = await_abort();
  close_pending();
  check_not_broken();
  if (state_.phase == Phase::idle) return locked;
  throw Error(Error::Kind::usage, std::string(call) +
                                      " cannot run during backward. Call it "
                                      "after backward() has returned.");
}

void Group::check_not_broken() const {
  if (state_.phase == Phase::broken) throw Error(Error::Kind::peer_lost, why_broken_);
}

// A forked child would speak as the rank that it was forked from.
void Group::check_not_forked() const {
  if (getpid() == process_id_) return;
  throw Error(Error::Kind::usage,
              "This process is a fork of a rank, and cannot take part in its rounds. Run its "
              "backward inside no_sync(), or on a copy of the module.");
}

void Group::run_collective(const Locked&, c10::function_ref<void()> action) {
  while_busy([&] {
    state_.scheduler().quiesce(/*for_round=*/false);
    state_.membership->run(state_, action, /*trains=*/false);
  });
}

// Only a mismatch, or a lack of memory or of ranks, is thrown by all ranks alike. After any other
// error this rank is out of step, and hangs up so that the others do not wait for it.
void Group::while_busy(c10::function_ref<void()> action) {
  check_not_forked();
  state_.phase = Phase::busy;
  if (!state_.rank_status->is_busy()) state_.rank_status->enter(Activity::call);
  const auto done = c10::make_scope_exit([&] { become_idle(); });
  const c10::InferenceMode normal_tensors(false);
  const c10::NoGradGuard no_grad;
  try {
    action();
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::too_few) {
      for (auto& [id, reducer] : state_.reducers) {
        if (reducer->part.in_round) reducer->abandon();
        reducer->clear_gradients();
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

void Group::run_locked(c10::function_ref<void(GroupState&)> action) {
  check_not_forked();
  const Locked locked = await_abort();
  check_not_broken();
  try {
    action(state_);
  } catch (const Error& error) {
    if (error.is_fatal()) break_off(error.what());
    throw;
  }
}

// For what autograd or the dispatcher calls.
void Group::as_hook(c10::function_ref<void()> action) {
  const std::lock_guard guard(mutex_);
  try {
    action();
  } catch (const Error& error) {
    if (error.is_fatal()) break_off(error.what());
    monitor::interrupts::rethrow();
    state_.process.raise(error);
  }
}

WrapperId Group::add(std::unique_ptr<ModuleCallbacks> callbacks, Options options, Route route,
                     c10::function_ref<void(Reducer&, GroupState&)> equip) {
  const Locked locked = lock_idle("bucketred.DDP(...)");
  users_thread_ = std::this_thread::get_id();
  const WrapperId id = state_.next_id++;
  const std::weak_ptr<Group> weak = weak_from_this();
  auto reducer = std::make_unique<Reducer>(state_, std::move(callbacks), std::move(options),
                                           [weak, id](Slot& slot, const at::Tensor& incoming) {
                                             if (const auto group = weak.lock())
                                               group->on_gradient(id, slot, incoming);
                                           });
  reducer->output_hooks = std::make_shared<OutputHooks>([weak, id](OutputHooks::Forward forward) {
    if (const auto group = weak.lock()) group->on_output(id, forward);
  });
  reducer->slot_table().set_route(route);
  equip(*reducer, state_);
  run_collective(locked, [&] {
    // It refers to the transport, which goes if this fails and is not tried again.
    auto failed = c10::make_scope_exit([&] {
      if (!state_.membership->survives_loss()) reducer.reset();
    });
    reducer->start();
    failed.release();
  });
  if (!ends_last_) publish(reducer->output_hooks);
  state_.reducers.emplace(id, std::move(reducer));
  state_.launch_order.add(id);
  for (auto& [other, each] : state_.reducers) each->has_run_backward = false;
  on_sync_point();
  state_.voided = Voided::no;
  try {
    state_.reducers.at(id)->notify(ModuleCallbacks::Event::values_synced);
  } catch (...) {
    close(id);
    throw;
  }
  return id;
}

std::vector<Answer> Group::all_gather_bytes(const std::string& call, const std::string& answer) {
  const auto ask = [&] {
    return all_gather_bytes_by_label(state_.channel(), {call, /*stands_alone=*/true}, answer);
  };
  if (const Locked locked = lock(); admission_ == Admission::under_way) return ask();
  std::vector<Answer> answers;
  run_collective(lock_idle(call.c_str()), [&] { answers = ask(); });
  return answers;
}

// It must not wait for the lock: the holder may be waiting for a comm hook's callback, on whose
// thread the collector has just run.
void Group::close(WrapperId id) {
  {
    const std::lock_guard guard(shared_mutex_);
    closing_.push_back(id);
  }
  if (const std::unique_lock guard(mutex_, std::try_to_lock); guard) close_pending();
}

void Group::close_pending() {
  if (state_.phase == Phase::in_backward || state_.phase == Phase::busy) return;
  std::unique_lock guard(shared_mutex_);
  const std::vector<WrapperId> ids = std::exchange(closing_, {});
  guard.unlock();
  for (WrapperId id : ids) {
    if (Reducer* reducer = state_.find(id)) reducer->close();
  }
}

bool Group::begin_forward(WrapperId id, bool trains) {
  const Locked locked = await_abort();
  close_pending();
  state_.voided = Voided::no;
  state_.rank_status->begin_forward();
  if (state_.phase == Phase::idle) users_thread_ = std::this_thread::get_id();
  Reducer* reducer = state_.find(id);
  if (reducer && state_.phase == Phase::idle && c10::GradMode::is_enabled()) {
    // Inside join(), a rank may skip what it likes.
    const bool expects_round = trains && !reducer->output_hooks->no_sync && !state_.join_sync;
    for (const auto& observer : reducer->observers()) observer->on_forward(expects_round);
  }
  return reducer != nullptr;
}

// All ranks are at one point, where the devices may have changed.
void Group::on_sync_point() {
  if (state_.needs_notices()) foreign::listen(before_foreign);
  state_.scheduler().on_sync_point();
}

void Group::set_backward(std::shared_ptr<BackwardEndHook> backward) {
  backward_ = backward;
  const std::lock_guard guard(shared_mutex_);
  shared_backward_.swap(backward);
}

void Group::become_idle() {
  for (auto& [id, reducer] : state_.reducers) {
    reducer->commit();
    reducer->part = {};
  }
  has_round_ = false;
  state_.notices.reset();
  set_backward(nullptr);
  self_.reset();  // Whoever called in holds the group too.
  state_.scheduler().become_idle();
  admission_ = Admission::due;
  state_.join_status = {};
  state_.rank_status->become_idle();
  if (state_.phase != Phase::broken) state_.phase = Phase::idle;
  close_pending();
}

// Closing the communicators is what tells the ranks that wait for this one.
void Group::break_off(const std::string& reason) {
  if (state_.phase == Phase::broken) return;
  state_.phase = Phase::busy;
  why_broken_ = reason;
  state_.mesh.abort();
  monitor::interrupts::run_handlers();  // Or one might raise in the Python that the rest calls.
  state_.notices.reset();
  state_.scheduler().break_off();
  for (auto& [id, reducer] : state_.reducers) {
    reducer->clear_gradients();
    reducer->engine().release(Engine::Release::transport);
  }
  state_.mesh.close();
  state_.membership = std::make_unique<Membership>();  // An elastic one leaves its protocol.
  state_.phase = Phase::broken;
  become_idle();
}

}  // namespace bucketred
