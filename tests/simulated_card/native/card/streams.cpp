#include "card/streams.h"

#include <Python.h>
#include <c10/util/Exception.h>
#include <pthread.h>
#include <unistd.h>

#include <random>
#include <utility>

#include "card/findings.h"
#include "card/pending.h"
#include "card/process.h"

namespace simulated_card {
namespace {

struct Streams {
  Clock clocks[kMaxCards * kStreamsPerCard];
  Clock host;
  int handed_out[kMaxCards][3];
  int sync_debug_mode;
  std::mt19937_64 dice;
  double stall_probability;
};

Streams& streams() { return immortal<Streams>(); }

thread_local int chosen_card = 0;
thread_local int chosen_streams[kMaxCards] = {};

// Null until the thread has waited for something that it keeps to itself.
thread_local Clock* private_clock = nullptr;

struct PrivateClockOwner {
  ~PrivateClockOwner() {
    share_waits();
    delete std::exchange(private_clock, nullptr);
  }
};

bool keeps_waits_to_itself() {
  char name[16] = {};
  pthread_getname_np(pthread_self(), name, sizeof(name));
  if (gettid() == getpid() || std::string_view(name).starts_with("pt_autograd")) return false;
  return std::string_view(name).starts_with("pt_gloo") || PyGILState_GetThisThreadState();
}

void note_host_has_seen(const Clock& clock) {
  if (!private_clock && keeps_waits_to_itself()) {
    thread_local const PrivateClockOwner owner;
    private_clock = new Clock;
  }
  const auto lock = lock_cards();
  (private_clock ? *private_clock : streams().host).join(clock);
}

// Whatever a thread queues comes after all that it has waited for.
Clock& clock_after_host(Stream stream) {
  note_use();
  Clock& clock = streams().clocks[stream.number()];
  clock.join(streams().host);
  if (private_clock) clock.join(*private_clock);
  return clock;
}

}  // namespace

int card_or_current(int card) {
  TORCH_CHECK(card < card_count(), "CUDA error: invalid device ordinal");
  return card < 0 ? chosen_card : card;
}

void set_current_card(int card) { chosen_card = card_or_current(card); }

Stream current_stream(int card) {
  card = card_or_current(card);
  return {card, chosen_streams[card]};
}

void set_current_stream(Stream stream) { chosen_streams[stream.card] = stream.id; }

Stream stream_from_pool(int card, StreamPool pool) {
  const auto lock = lock_cards();
  card = card_or_current(card);
  const int number = static_cast<int>(pool);
  const int turn = streams().handed_out[card][number]++ % kStreamsPerPool;
  return {card, 1 + number * kStreamsPerPool + turn};
}

Moment advance(Stream stream) {
  const auto lock = lock_cards();
  return clock_after_host(stream).advance(stream);
}

Clock record(Stream stream) {
  const auto lock = lock_cards();
  return clock_after_host(stream);
}

void order_after(Stream stream, const Clock& clock) {
  const auto lock = lock_cards();
  streams().clocks[stream.number()].join(clock);
}

bool has_seen(Stream stream, Moment moment) {
  const auto lock = lock_cards();
  return streams().clocks[stream.number()].has_seen(moment);
}

bool all_threads_have_seen(Moment moment) {
  const auto lock = lock_cards();
  return streams().host.has_seen(moment);
}

void host_waits(const Clock& clock, const std::string& why, bool is_avoidable) {
  if (is_avoidable) {
    TORCH_CHECK(sync_debug_mode() != 2, "called a synchronizing CUDA operation (", why, ")");
    if (sync_debug_mode() == 1) TORCH_WARN("called a synchronizing CUDA operation (", why, ")");
  }
  count("syncs", why);
  finish_until(clock, /*blocks=*/true);
  note_host_has_seen(clock);
}

void host_waits_for_card(int card) {
  card = card_or_current(card);
  Clock all = record({card, 0});
  {
    const auto lock = lock_cards();
    for (int id = 1; id < kStreamsPerCard; ++id) {
      all.join(streams().clocks[Stream{card, id}.number()]);
    }
  }
  host_waits(all, "device", /*is_avoidable=*/false);
}

void share_waits() {
  if (!private_clock) return;
  const auto lock = lock_cards();
  streams().host.join(*private_clock);
}

void set_sync_debug_mode(int mode) { streams().sync_debug_mode = mode; }
int sync_debug_mode() { return streams().sync_debug_mode; }

bool Event::poll() {
  note_use();
  count("polls");
  {
    const auto lock = lock_cards();
    Clock known = streams().host;
    if (private_clock) known.join(*private_clock);
    if (known.has_seen(clock)) return true;
    if (!std::exchange(was_polled, true)) return false;
  }
  if (!finish_until(clock, /*blocks=*/false)) return false;
  note_host_has_seen(clock);
  return true;
}

void stall(int card) { finish_collectives(card_or_current(card), Progress::State::ended); }

void stall_at_random(uint64_t seed, double probability) {
  const auto lock = lock_cards();
  streams().dice.seed(seed);
  streams().stall_probability = probability;
}

void maybe_stall(int card) {
  {
    const auto lock = lock_cards();
    const double probability = streams().stall_probability;
    if (probability == 0 || !std::bernoulli_distribution(probability)(streams().dice)) return;
  }
  count("stalls");
  stall(card);
}

}  // namespace simulated_card
