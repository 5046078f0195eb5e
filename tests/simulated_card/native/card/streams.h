// The order among streams, and what the host knows of their progress.
//
// The main thread, autograd's and the extension's share one clock, which all threads see. Gloo's
// and Python's others keep what they have waited for, until they call `share_waits` or end.
#pragma once

#include "card/clock.h"

namespace simulated_card {

// A card's index of -1 means the current one. Both choices belong to the calling thread.
int card_or_current(int card = -1);
void set_current_card(int card);
Stream current_stream(int card = -1);
void set_current_stream(Stream stream);
Stream stream_from_pool(int card, StreamPool pool);

Moment advance(Stream stream);
Clock record(Stream stream);
void order_after(Stream stream, const Clock& clock);
bool has_seen(Stream stream, Moment moment);
bool all_threads_have_seen(Moment moment);

// `is_avoidable` is for the waits that torch.cuda.set_sync_debug_mode objects to.
void host_waits(const Clock& clock, const std::string& why, bool is_avoidable);
void host_waits_for_card(int card);
void share_waits();
void set_sync_debug_mode(int mode);
int sync_debug_mode();

// An event, as the host polls it. The first answer is "not yet", so that the code for that runs.
struct Event {
  Clock clock;
  bool was_polled = false;

  bool poll();
};

// A device-wide sync that nobody has asked for, as in cudaFree or at a kernel's first load. It can
// deadlock, but no program may count on it, so it orders nothing.
void stall(int card);
void stall_at_random(uint64_t seed, double probability);
void maybe_stall(int card);

}  // namespace simulated_card
