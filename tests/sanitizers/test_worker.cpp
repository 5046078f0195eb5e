#include <future>

#include "check.h"
#include "core/worker.h"

namespace bucketred::testing::working {

TEST(a_worker_runs_each_posters_tasks_in_order_and_shows_their_effects_once_idle) {
  Worker worker;
  int done[3] = {};
  std::vector<std::thread> posters;
  for (int& count : done) {
    posters.emplace_back([&] {
      for (int task = 0; task < 200; ++task)
        worker.post([&count, task] { CHECK(count++ == task); });
      worker.wait_until_idle();
      CHECK_EQ(count, 200);
    });
  }
  for (std::thread& poster : posters) poster.join();
  CHECK(worker.becomes_idle(std::chrono::seconds(0)));
}

TEST(a_worker_may_be_destroyed_by_its_own_task_or_abandoned) {
  for (int round = 0; round < 50; ++round) {
    const auto ended = std::make_shared<std::promise<int>>();
    std::future<int> result = ended->get_future();
    if (auto* worker = new Worker; round % 2) {
      worker->post([=] {
        delete worker;
        ended->set_value(round);
      });
    } else {
      worker->post([=] { ended->set_value(round); });
      worker->abandon();
      delete worker;
    }
    CHECK_EQ(result.get(), round);
  }
}

}  // namespace bucketred::testing::working
