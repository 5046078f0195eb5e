#include <signal.h>

#include <thread>

#include "check.h"
#include "liveness/interrupts.h"
#include "liveness/wait.h"

namespace bucketred::testing::waiting {

using namespace liveness;

TEST(a_signal_ends_the_main_threads_wait_while_others_come_and_go_and_are_looked_at) {
  const auto handler = [](int) {};
  signal(SIGINT, handler);
  interrupts::serve({[] { throw std::runtime_error("Ctrl-C"); }, [] { return true; },
                     reinterpret_cast<const void*>(static_cast<void (*)(int)>(handler))});
  const pthread_t main_thread = pthread_self();
  CHECK(interrupts::listen(main_thread));

  const auto tripwire = std::make_shared<Tripwire>();
  std::atomic<bool> is_over = false;
  std::thread vigil([&] {
    while (!is_over) keep_watch(std::chrono::milliseconds(5), main_thread);
  });
  std::thread bystander([&] {
    while (!is_over) {
      const Wait brief(tripwire);
      tripwire->whereabouts()->note_dropped(1, /*is_a_step=*/true);
      tripwire->whereabouts()->tell();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  {
    std::atomic<bool> is_woken = false;
    Wait wait(tripwire, [&] { is_woken = true; });
    raise(SIGINT);
    while (!is_woken) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    wait.heed();
  }
  is_over = true;
  vigil.join();
  bystander.join();
  signal(SIGINT, SIG_DFL);
  CHECK(tripwire->is_tripped() && tripwire->is_interrupted());
}

}  // namespace bucketred::testing::waiting
