// Ranks meet only in the segment, so it alone must order what they read and write.
#include <unistd.h>

#include "check.h"
#include "comm/shm/or_exchange.h"
#include "comm/shm/queue.h"
#include "core/error.h"
#include "core/worker.h"
#include "one_process.h"

namespace bucketred::testing::shared_memory {

using shm::Call;
using BlockPtr = std::shared_ptr<shm::Block>;
using namespace std::chrono_literals;

struct Rank {
  Rank(int descriptor, int number, int size)
      : number(number), size(size), segment(new shm::Segment(descriptor, number, size)) {}

  // The bucket has this rank's number plus `base` plus the position, in each element.
  BlockPtr bucket(size_t count, double base = 0) {
    BlockPtr block = heap->allocate(count * sizeof(double));
    double* values = values_of(block);
    for (size_t at = 0; at < count; ++at) values[at] = number + base + at;
    return block;
  }

  static double* values_of(const BlockPtr& block) {
    return reinterpret_cast<double*>(block->start);
  }

  shm::Queue::Sequence launch(Call::Kind kind, size_t count, BlockPtr input, BlockPtr output) {
    const Call call{kind,           kernels::Type::f64, size - 1, count * sizeof(double),
                    input->address, output->address};
    return queue.launch(call, {input, output});
  }

  double sum_at(double base) const { return size * base + size * (size - 1) / 2; }

  void raw_or(std::span<uint64_t> words) {
    or_exchange.raw_or(words, [this] { return queue.work(); });
  }

  const int number, size;
  const std::shared_ptr<shm::Segment> segment;
  const std::shared_ptr<shm::Heap> heap = std::make_shared<shm::Heap>(segment);
  const std::shared_ptr<AbortSignal> abort_signal = std::make_shared<AbortSignal>();
  shm::Peers peers{*segment, 100s, abort_signal};
  shm::OrExchange or_exchange{*segment, peers};
  shm::Queue queue{*segment, peers};
};

void on_ranks(int size, const std::function<void(Rank&)>& body) {
  const int file = shm::Segment::create(size);
  std::deque<Rank> ranks;
  for (int number = 0; number < size; ++number) ranks.emplace_back(reopen(file), number, size);
  close(file);
  // Mapping takes a lock, which would order the ranks.
  for (Rank& rank : ranks) {
    for (int other = 0; other < size; ++other) rank.segment->at(shm::Segment::window_of(other, 0));
  }
  std::vector<std::thread> threads;
  for (Rank& rank : ranks) threads.emplace_back([&] { body(rank); });
  for (std::thread& thread : threads) thread.join();
}

std::string loss_in(const std::function<void()>& wait) {
  try {
    wait();
  } catch (const Error& error) {
    CHECK(error.kind() == Error::Kind::peer_lost);
    return error.what();
  }
  return "";
}

TEST(ranks_merge_words_by_or) {
  on_ranks(4, [](Rank& rank) {
    for (uint64_t round = 0; round < 200; ++round) {
      std::vector<uint64_t> words(round % 100 == 0 ? 5000 : 3, round << 8 | 1 << rank.number);
      if (round % 50 == 10u + rank.number) std::this_thread::sleep_for(2ms);  // The others sleep.
      rank.raw_or(words);
      for (uint64_t word : words) CHECK(word == (round << 8 | 15));
    }
  });
}

TEST(each_kind_of_collective_lands_whole_and_its_memory_is_used_again) {
  on_ranks(3, [](Rank& rank) {
    constexpr size_t kShare = 6000, kAll = 3 * kShare;  // Chunks that span shares.
    for (int round = 0; round < 4; ++round) {
      const BlockPtr sum = rank.bucket(kAll, round), copy = rank.bucket(kAll);
      const BlockPtr share = rank.bucket(kShare), whole = rank.bucket(kAll);
      rank.launch(Call::Kind::all_reduce, kAll, sum, sum);
      rank.launch(Call::Kind::broadcast, kAll, copy, copy);
      rank.queue.wait(rank.launch(Call::Kind::reduce_scatter, kAll, rank.bucket(kAll), share));
      rank.queue.wait(rank.launch(Call::Kind::all_gather, kAll, share, whole));
      const double *sums = rank.values_of(sum), *copies = rank.values_of(copy);
      const double* gathered = rank.values_of(whole);
      for (size_t at = 0; at < kAll; ++at) {
        CHECK(sums[at] == rank.sum_at(round + at) && copies[at] == 2 + at);
        CHECK(gathered[at] == rank.sum_at(at));
      }
      rank.heap->sweep();
    }
  });
}

// As in a round: backward launches, a helper sums, and the ledger goes meanwhile.
TEST(more_launches_than_the_ring_holds_land_with_a_helper_beside_the_ledger) {
  on_ranks(3, [](Rank& rank) {
    Worker helper;
    for (int round = 0; round < 2; ++round) {
      std::vector<BlockPtr> buckets;
      shm::Queue::Sequence last = 0;
      for (int number = 0; number < 300; ++number) {
        const BlockPtr bucket = buckets.emplace_back(rank.bucket(4, number));
        last = rank.launch(Call::Kind::all_reduce, 4, bucket, bucket);
        if (number % 40 == rank.number || !rank.queue.is_posted(last)) {
          helper.post([&rank, last] { rank.queue.wait(last); });
        }
      }
      uint64_t ledger[] = {1u << rank.number};
      rank.raw_or(ledger);
      rank.queue.wait(last);
      CHECK(ledger[0] == 7 && rank.queue.is_empty());
      for (int number = 0; number < 300; ++number) {
        CHECK(rank.values_of(buckets[number])[3] == rank.sum_at(number + 3));
      }
      helper.post([buckets = std::move(buckets)] {});  // Any thread may free them.
    }
  });
}

TEST(waiters_hear_of_a_rank_that_leaves_or_dies_and_of_the_abort_signal) {
  for (const std::string word : {"has left", "has died", "aborted"}) {
    on_ranks(3, [&](Rank& rank) {
      uint64_t words[] = {0};
      rank.raw_or(words);
      if (rank.number == 2) {
        std::this_thread::sleep_for(5ms);
        if (word == "has left") rank.peers.leave(/*is_midway=*/false);
        if (word == "has died") rank.segment->end_presence();
        return;
      }
      const BlockPtr bucket = rank.bucket(4);
      const shm::Queue::Sequence ticket = rank.launch(Call::Kind::all_reduce, 4, bucket, bucket);
      const auto expect_loss = [&](const std::function<void()>& wait) {
        CHECK(loss_in(wait).find(word) != std::string::npos);
      };
      Worker helper, monitor_thread;
      helper.post([&] { expect_loss([&] { rank.queue.wait(ticket); }); });
      if (word == "aborted")
        monitor_thread.post([&] { rank.abort_signal->abort("It has aborted."); });
      expect_loss([&] { rank.raw_or(words); });
    });
  }
}

// This one is wrong on purpose, and must be reported.
TEST(racy_ranks_write_to_one_bucket) {
  on_ranks(2, [](Rank& rank) {
    const BlockPtr bucket = rank.bucket(1);
    uint64_t address[] = {rank.number == 0 ? bucket->address : 0};
    rank.raw_or(address);
    if (rank.number == 1) std::this_thread::sleep_for(20ms);
    *reinterpret_cast<double*>(rank.segment->at(address[0])) = rank.number;
    std::this_thread::sleep_for(200ms);
  });
}

}  // namespace bucketred::testing::shared_memory
