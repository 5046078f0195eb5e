// What the cards need of their process: one lock, the rule for forks, and waits without the GIL.
#pragma once

#include <functional>
#include <mutex>

namespace simulated_card {

// Guards all state in this folder but the fabric's. Nobody waits while holding it.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_cards();

// Threads may use the cards while the process exits, so their state is never destroyed.
template <typename T>
T& immortal() {
  static T* const value = new T();
  return *value;
}

// Call it once, before anything else.
void set_up_process(int cards);
int card_count();

// As with CUDA, a child that was forked after the cards' first use cannot use them. This throws.
void note_use();
bool is_in_bad_fork();

// Kernels run on the launching thread, so it may have to wait where a real one would not.
void without_gil(const std::function<void()>& wait);

}  // namespace simulated_card
