#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

namespace bucketred::shm {

// A place in a segment, which means the same on every rank.
using Address = uint64_t;

// The memory that the ranks of one group share. Any thread may use it.
//
// [Note: the segment]
// It is one sparse file without a name, from memfd_create. So /dev/shm and its size do not matter,
// only the processes that were handed the descriptor can reach it, and it goes with the last of
// them, however they end. Its size is sealed, and a page is committed before its first use by a
// call that can fail, so no access raises SIGBUS.
//
// The file has a region for what the ranks coordinate through, and one for each rank's heap. A
// region is a row of windows, each twice the size of the last, which a rank maps when it first
// meets an address in one.
class Segment {
 public:
  static constexpr int kWindows = 14;

  enum class Control { peers, or_exchange, queue };

  // Makes the file for `size` ranks, and returns its descriptor. All of this class throws
  // std::system_error.
  static int create(int size);

  // Takes the descriptor over, and shows the other ranks that this one is present.
  Segment(int descriptor, int rank, int size);
  ~Segment();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Committed memory that began as zeros. It is valid until `leave`.
  std::byte* control(Control part, size_t bytes);

  static Address window_of(int rank, int number) { return start_of(1 + rank, number); }
  Address own_window(int number) const { return window_of(rank_, number); }
  static size_t window_bytes(int number) { return size_t{64} << 20 << number; }

  std::byte* at(Address address) {
    std::byte* window = windows_[address >> kWindowBits].load(std::memory_order_acquire);
    return (window ? window : map(address >> kWindowBits)) + address % (Address{1} << kWindowBits);
  }

  // Copies without mapping, so that the pages do not count as this process's. Returns an errno.
  int read(Address address, std::byte* to, size_t bytes) const;

  void commit(Address address, size_t bytes);
  void discard(Address address, size_t bytes);

  // False once that process has ended or left. Its forked children do not count.
  bool is_present(int rank) const;

  // Whether this process is a forked child of the rank. What it writes to the rank's heap stays
  // private to it, and it must use nothing else.
  bool is_inherited() const { return is_inherited_; }

  // It has no thread at work in the segment any more.
  void end_presence();

  // Ends this rank's presence, and unmaps all but its heap, where gradients may still live.
  void leave();

 private:
  static constexpr int kWindowBits = 40, kWindowsInRegion = 16;

  static Address start_of(int region, int window) {
    return (Address{1} * region * kWindowsInRegion + window) << kWindowBits;
  }

  static void watch_forks(Segment* segment, bool is_watched);
  std::byte* map(size_t window);
  void unmap(size_t window);
  bool is_own(size_t window) const { return window / kWindowsInRegion == 1u + rank_; }
  void become_inherited();

  const int descriptor_, rank_, size_;
  bool is_inherited_ = false;
  std::mutex mapping_;
  std::vector<std::atomic<std::byte*>> windows_;
};

}  // namespace bucketred::shm
