#include <signal.h>

#include <thread>

#include "check.h"
#include "monitor/wait.h"

namespace bucketred::testing::waiting {

using namespace monitor;

TEST(a_signal_ends_the_main_threads_wait_while_others_come_and_go_and_are_looked_at) {
  const auto handler = [](int) {};
  signal(SIGINT, handler);
  interrupts::set_interpreter({[] { throw std::runtime_error("Ctrl-C"); }, [] { return true; },
                               reinterpret_cast<const void*>(static_cast<void (*)(int)>(handler))});
  const pthread_t main_thread = pthread_self();
  CHECK(interrupts::install_handler(main_thread));

  const auto abort_signal = std::make_shared<AbortSignal>();
  std::atomic<bool> is_over = false;
  std::thread watchdog([&] {
    while (!is_over) watchdog_sleep(std::chrono::milliseconds(5), main_thread);
  });
  std::thread bystander([&] {
    while (!is_over) {
      const Wait brief(abort_signal);
      abort_signal->rank_status()->note_dropped(1, /*is_a_step=*/true);
      abort_signal->rank_status()->snapshot();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  {
    std::atomic<bool> is_woken = false;
    Wait wait(abort_signal, [&] { is_woken = true; });
    raise(SIGINT);
    while (!is_woken) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    wait.run_signal_handler();
  }
  is_over = true;
  watchdog.join();
  bystander.join();
  signal(SIGINT, SIG_DFL);
  CHECK(abort_signal->is_aborted() && abort_signal->is_interrupted());
}

}  // namespace bucketred::testing::waiting
