#pragma once

#include <mutex>

#include "reducer/round.h"

namespace bucketred {

// All wrappers of one process group. They share its transports, and one backward is one round for
// all of them. The group turns autograd's events into that round.
//
// The user's thread and autograd's threads call it, and one lock covers all that it owns. Nobody
// may hold the GIL while taking that lock, because its holder calls into Python.
class Group : public std::enable_shared_from_this<Group> {
 public:
  // The group's state, for as long as this holds the lock.
  struct Locked {
    GroupState* operator->() const { return &state; }

    GroupState& state;
    std::unique_lock<std::recursive_mutex> lock;
  };

  // The groups of one backward end their rounds in order of construction, but for `ends_last`.
  Group(Mesh mesh, std::unique_ptr<Membership> membership, ProcessCallbacks& process,
        bool ends_last = false);

  // Collective. `equip` gives the new reducer its engine and its observers.
  WrapperId add(std::unique_ptr<ModuleCallbacks> callbacks, Options options, Route route,
                c10::function_ref<void(Reducer&, GroupState&)> equip);

  // Not collective, and safe at any moment: the garbage collector calls it.
  void close(WrapperId id);

  // Notes that a step has begun. Returns false if the wrapper has left the group. `trains` is
  // whether the module is in training mode.
  bool begin_forward(WrapperId id, bool trains);

  // Rounds that no backward starts.

  void reduce(WrapperId id);
  void abort_step(WrapperId id, Failure::Cause cause);

  // Ahead of a sharded step or a checkpoint. It returns once all ranks are in it, and rounds have
  // seen all that a sharded wrapper has.
  void assemble(WrapperId id);

  // Serves the rounds of other ranks until all are at an optimizer's step.
  void meet_for_step();

  // Between two steps. Returns whether a replacement has asked any rank to let it in.
  bool pass_boundary(bool join_requested);

  // On a rank that has joined: gives zeros to the round that the others have called.
  void serve(JoinStatus join_status);

  // Empty rounds count too, so all ranks have the same number. It needs no lock.
  uint64_t rounds_run() const { return rounds_run_; }

  // The way in for all that concerns one wrapper, or one engine.

  // At any moment.
  Locked lock() { return {state_, std::unique_lock(mutex_)}; }

  // Waits until the round of a backward that has raised is over.
  Locked await_abort();

  // Throws during backward, with `call` in the message, and if the group is broken.
  Locked lock_idle(const char* call);

  // Runs `action` on all ranks together, under a lock from `lock_idle`. After a loss it runs again,
  // if the membership goes on. An error that not all ranks throw breaks the group.
  void run_collective(const Locked&, c10::function_ref<void()> action);

  // For a scheduler's calls in the middle of forward or backward. A lost rank breaks the group.
  void run_locked(c10::function_ref<void(GroupState&)> action);

  // Collective. Ranks are given by their labels.
  std::vector<Answer> all_gather_bytes(const std::string& call, const std::string& answer);

 private:
  using Phase = GroupState::Phase;
  using Activity = monitor::RankStatus::Activity;

  // Whether the round may begin: the ranks have a quorum and, inside `join()`, have agreed on it.
  enum class Admission { due, under_way, passed, refused };

  // group.cpp
  void check_not_forked() const;
  void check_not_broken() const;
  void while_busy(c10::function_ref<void()> action);
  void as_hook(c10::function_ref<void()> action);
  void on_sync_point();
  void set_backward(std::shared_ptr<autograd::BackwardEndHook> backward);
  void become_idle();
  void close_pending();
  void break_off(const std::string& reason);

  // group_backward.cpp
  void on_gradient(WrapperId id, Slot& slot, const at::Tensor& incoming);
  void on_output(WrapperId id, autograd::OutputHooks::Forward forward);
  bool enter(Reducer& reducer, const autograd::Task& task,
             std::optional<autograd::OutputHooks::Forward> forward);
  void follow_backward(const autograd::Task& task);
  void on_backward_end(const autograd::BackwardEndHook& backward,
                       std::optional<std::string> failure);
  [[noreturn]] static void refuse_capture();

  // group_rounds.cpp
  bool admit_round(bool trains);
  void run_rounds(std::optional<Failure> failure, Progress progress = Progress::final);
  Round::Outcome run_round(std::optional<Failure> failure, Progress progress,
                           bool join_requested = false);
  void after_round(const Round::Outcome& outcome);

  // group_foreign.cpp
  static void before_foreign(const foreign::Collective& collective);
  static void meet_other_groups();
  void publish(const std::shared_ptr<autograd::OutputHooks>& output_hooks);
  bool are_others_in_graph(const autograd::Task& task) const;
  void await_failed_round();
  bool may_be_in_this_round() const;
  bool is_in_this_round() const;

  const bool ends_last_;
  const uint64_t number_;  // Its position among the groups whose rounds end in one backward.
  const int process_id_;

  std::recursive_mutex mutex_;
  GroupState state_;
  std::string why_broken_;
  Admission admission_ = Admission::due;

  // While a backward runs.
  std::shared_ptr<autograd::BackwardEndHook> backward_;
  std::shared_ptr<Group> self_;  // The other ranks count on this round, whatever the user deletes.
  uint64_t events_ = 0;

  // The rest is read without the lock.
  std::atomic<uint64_t> rounds_run_ = 0;
  std::atomic<bool> has_round_ = false;  // The running backward is a round that has yet to end.
  std::atomic<std::thread::id> round_thread_;      // Of its latest event.
  std::atomic<uint64_t> round_task_ = UINT64_MAX;  // Its outermost task, once that is known.
  std::atomic<std::thread::id> users_thread_;      // Of the latest forward, or the newest wrapper.

  std::mutex shared_mutex_;  // For the next two. Nothing is called under it.
  std::shared_ptr<autograd::BackwardEndHook> shared_backward_;
  std::vector<WrapperId> closing_;
};

}  // namespace bucketred
