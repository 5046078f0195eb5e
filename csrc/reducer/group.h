#pragma once

#include <mutex>

#include "comm/foreign.h"
#include "comm/shm.h"
#include "monitor/interrupts.h"
#include "reducer/overlap.h"
#include "reducer/transactions.h"
#include "shard/turns.h"
#include "shard/weights.h"

namespace bucketred {

// All wrappers of one process group. They share its transports, and one backward is one round for
// all of them. The group turns the events of a backward into that round.
//
// The user's thread and autograd's threads call it, and one lock covers all that it owns. Nobody
// may hold the GIL while taking that lock, because its holder calls into Python.
class Group : public std::enable_shared_from_this<Group> {
 public:
  // The groups of one backward end their rounds in order of construction, but for `ends_last`.
  Group(std::unique_ptr<Transport> transport, std::unique_ptr<Process> process, bool ends_last);

  // One that goes on without lost ranks. It takes neither shared memory nor sharded wrappers.
  Group(std::unique_ptr<Membership> membership, std::unique_ptr<Process> process);

  // Collective, and at most once. From then on the ledger goes through `memory`, as do the buckets
  // of the wrappers that ask for it.
  void share_memory(SharedMemory memory);

  // From now on it says there where this rank is.
  void report_to(std::shared_ptr<monitor::RankStatus> rank_status);

  // Collective.
  WrapperId add(std::unique_ptr<Owner> owner, Options options, Route route);
  std::vector<Answer> all_gather_bytes(const std::string& call,
                                       const std::string& answer);  // By label.
  void sync_values(WrapperId id, int source);

  // Not collective, and safe at any moment: the garbage collector calls it.
  void close(WrapperId id);

  // Null if the wrapper has left the group, because some rank closed it.
  std::shared_ptr<autograd::OutputHooks> output_hooks(WrapperId id);
  Stats stats(WrapperId id, bool detail);
  std::vector<std::string> last_arrived(WrapperId id);
  void set_route(WrapperId id, Route route);
  void anticipate(WrapperId id, const std::string& place,
                  const std::vector<at::Tensor>& parameters);

  // What this rank adds to the wrapper's part of every ledger from now on, and the OR of all ranks'
  // in the latest ledger.
  void set_rider(WrapperId id, Section::Rider rider);
  Section::Rider merged_rider(WrapperId id);

  // Whether it has lost a rank, or left the others after an error of its own.
  bool is_broken();

  // Waits until a backward that has raised is dealt with.
  void await_abort();

  // Notes that a step has begun. Returns false if the wrapper has left the group. `trains` is
  // whether the module is in training mode.
  bool begin_forward(WrapperId id, bool trains);

  // Whether the last round was voided, with no forward since. Asking resets it.
  Voided take_voided();

  void reduce(WrapperId id);
  void abort_step(WrapperId id, Failure::Cause cause);

  // Collective, ahead of a sharded step or a checkpoint. It returns once all ranks are in it, and
  // rounds have seen all that a sharded wrapper has.
  void assemble(WrapperId id);

  // Serves the rounds of other ranks until all are at an optimizer's step.
  void meet_for_step();

  // Empty rounds count too, so all ranks have the same number.
  uint64_t rounds_run() const { return rounds_run_; }

  // Collective, between steps. Returns whether any rank has heard a replacement knock.
  bool pass_boundary(bool join_requested);

  // Whether a local backward has left gradients that no round has taken.
  bool is_accumulating();

  // These follow `assemble`. See `Engine::habits` and `update_weights`.
  std::vector<int64_t> habits(WrapperId id);
  void resume(WrapperId id, std::vector<int64_t> habits);
  std::vector<std::shared_ptr<Shard>> shards(WrapperId id);
  void update(WrapperId id, const std::vector<std::shared_ptr<Shard>>& shards,
              const StepSlices& step);

  // For stage 3. The first two are collective.
  void broadcast(WrapperId id, const at::Tensor& flat, int source);
  std::shared_ptr<Turns::UnitTable> add_shelf(WrapperId id, Units units,
                                              std::chrono::milliseconds patience);
  bool is_ordered(WrapperId id);
  void with_turns(c10::function_ref<void(Turns&)> action);

  // Inside `join()`, each round begins with a join sync, before anything is launched. It may use
  // `poll`. If it throws, there is no round.
  void set_join_sync(std::function<Attendance()> join_sync);

  // On a rank that has joined: gives zeros to the round that the others have called.
  void serve(Attendance attendance);

 private:
  enum class State { idle, in_backward, busy, broken };
  enum class JoinSync { due, under_way, passed, refused };
  using Place = monitor::RankStatus::Phase;
  using Lock = std::unique_lock<std::recursive_mutex>;

  // Inside backward.
  void on_arrival(WrapperId id, Slot& slot, const at::Tensor& incoming);
  void on_output_hook(WrapperId id, autograd::OutputHooks::Forward forward);
  bool enter(Wrapper& wrapper, const autograd::Task& task,
             std::optional<autograd::OutputHooks::Forward> forward);
  void watch_backward(const autograd::Task& task);
  void begin_round(Wrapper& wrapper);
  void advance(Wrapper& wrapper, const Slot& arrived);
  bool may_launch_early(const Reducer& reducer, size_t place);
  void flush();
  void on_backward_end(const autograd::BackwardEndHook& watch, std::optional<std::string> failure);
  template <typename Action>
  void as_hook(const Action& action);

  // Beside collectives that are not this group's. The first two take the locks that they need.
  static void before_foreign(const foreign::Collective& collective);
  static void meet_neighbours();
  void await_failed_round();
  void make_way(const foreign::Collective& collective);
  bool may_be_in_this_round() const;  // It needs no lock.
  bool is_in_this_round() const;
  void launch_all_early();
  void end_overlap();
  void on_another_thread(c10::function_ref<void()> action);

  ControlChannel& channel() { return (shared_memory_ ? *shared_memory_ : *transport_).channel(); }
  Lock lock_for_user(const char* call);
  void await_abort(Lock& lock);
  Wrapper* find(WrapperId id);
  Wrapper& require(WrapperId id, const char* call);
  void check_not_forked() const;
  [[noreturn]] static void refuse_capture();
  bool call_roll(bool trains);
  void run_rounds(std::optional<Failure> failure, Progress progress = Progress::final);
  RoundEnd::Outcome run_round(std::optional<Failure> failure, Progress progress,
                              bool join_requested = false);
  void note_round(const RoundEnd::Outcome& outcome);
  void run_hooks(const std::vector<WrapperId>& ids);
  void while_busy(c10::function_ref<void()> action, bool trains = false,
                  c10::function_ref<void(const std::exception&)> make_room = nullptr);
  void come_to_rest();
  void set_watch(std::shared_ptr<autograd::BackwardEndHook> watch);
  void become_idle();
  void close_pending();
  void break_off(const std::string& reason);

  const uint64_t number_;
  const int process_id_;
  const std::unique_ptr<Process> process_;
  std::shared_ptr<Transport> transport_;
  std::shared_ptr<Transport> shared_memory_;

  std::recursive_mutex mutex_;
  State state_ = State::idle;
  std::string why_broken_;
  std::shared_ptr<monitor::RankStatus> rank_status_ = std::make_shared<monitor::RankStatus>();
  Courier courier_;
  Wrappers wrappers_;
  Overlap overlap_;
  Turns turns_;
  WrapperId next_id_ = 0;
  Schedule schedule_;
  Notices notices_;
  std::optional<Transactions> transactions_;
  Voided voided_ = Voided::no;
  std::atomic<uint64_t> rounds_run_ = 0;

  std::mutex closing_mutex_;
  std::vector<WrapperId> closing_;

  std::function<Attendance()> join_sync_;
  JoinSync join_sync_state_ = JoinSync::due;
  Attendance attendance_;

  // While a backward runs.
  std::shared_ptr<autograd::BackwardEndHook> watch_;
  std::shared_ptr<Group> self_;  // The other ranks count on this round, whatever the user deletes.
  uint64_t events_ = 0;

  // Any thread may read these: whether the backward is a round that has yet to end, the thread of
  // its latest event, and its outermost task if that is known.
  std::atomic<bool> has_round_ = false;
  std::atomic<std::thread::id> round_thread_;
  std::atomic<uint64_t> round_task_ = UINT64_MAX;

  // Likewise: `watch_`, and the thread that made the latest wrapper or ran the latest forward.
  std::mutex shown_watch_mutex_;
  std::shared_ptr<autograd::BackwardEndHook> shown_watch_;
  std::atomic<std::thread::id> users_thread_;
};

template <typename Action>
void Group::as_hook(const Action& action) {
  const Lock lock(mutex_);
  try {
    action();
  } catch (const Error& error) {
    if (error.is_fatal()) break_off(error.what());
    monitor::interrupts::rethrow();
    process_->raise(error);
  }
}

}  // namespace bucketred
