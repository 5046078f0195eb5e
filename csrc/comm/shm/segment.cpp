#include "comm/shm/segment.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <set>
#include <string>
#include <system_error>
#include <utility>

namespace bucketred::shm {
namespace {

// Linux's values, for a C library that is older than the kernel.
constexpr unsigned kCloseOnExecAndAllowSealing = 1 | 2;
constexpr int kAddSeals = 1033, kSealSize = 1 | 2 | 4;
constexpr int kPopulateWritable = 23;

[[noreturn]] void fail(const std::string& what, int code = errno) {
  throw std::system_error(code, std::generic_category(), what);
}

[[noreturn]] void close_and_fail(int descriptor, const char* what, int code = errno) {
  close(descriptor);
  fail(what, code);
}

// A rank is present while it holds a record lock on the byte of its number. Unlike a socket or a
// pipe, such a lock is not inherited by a data loader's workers, and unlike a process id it means
// the same in every namespace.
struct flock presence_of(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1, .l_pid = 0};
}

}  // namespace

int Segment::create(int size) {
  const auto bytes = static_cast<off_t>(start_of(1 + size, 0));
  rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < static_cast<rlim_t>(bytes)) {
    fail("ulimit -f forbids a large sparse file", EFBIG);
  }
  const auto descriptor =
      static_cast<int>(syscall(SYS_memfd_create, "bucketred", kCloseOnExecAndAllowSealing));
  if (descriptor < 0) fail("memfd_create");
  if (fchmod(descriptor, S_IRUSR | S_IWUSR) != 0 || ftruncate(descriptor, bytes) != 0 ||
      fcntl(descriptor, kAddSeals, kSealSize) != 0) {
    close_and_fail(descriptor, "sizing the segment");
  }
  return descriptor;
}

Segment::Segment(int descriptor, int rank, int size)
    : descriptor_(descriptor), rank_(rank), size_(size), windows_((1 + size) * kWindowsInRegion) {
  struct flock lock = presence_of(rank);
  if (fcntl(descriptor, F_SETFD, FD_CLOEXEC) != 0 || fcntl(descriptor, F_SETLK, &lock) != 0) {
    close_and_fail(descriptor, "locking the segment");
  }
  watch_forks(this, true);
}

Segment::~Segment() {
  watch_forks(this, false);
  for (size_t window = 0; window < windows_.size(); ++window) unmap(window);
  close(descriptor_);
}

std::byte* Segment::control(Control part, size_t bytes) {
  const int window = static_cast<int>(part);
  if (bytes > window_bytes(window)) fail("there are too many ranks on this host", ENOMEM);
  commit(start_of(0, window), bytes);
  return at(start_of(0, window));
}

std::byte* Segment::map(size_t window) {
  const std::lock_guard lock(mapping_);
  if (std::byte* known = windows_[window]) return known;
  const size_t bytes = window_bytes(window % kWindowsInRegion);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_,
                     static_cast<off_t>(window) << kWindowBits);
  if (start == MAP_FAILED) fail("mapping " + std::to_string(bytes >> 20) + " MiB of shared memory");
  madvise(start, bytes, MADV_DONTDUMP);  // A core dump would commit every page of it.
  return windows_[window] = static_cast<std::byte*>(start);
}

void Segment::unmap(size_t window) {
  if (std::byte* start = windows_[window].exchange(nullptr)) {
    munmap(start, window_bytes(window % kWindowsInRegion));
  }
}

int Segment::read(Address address, std::byte* to, size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_, to + done, bytes - done, static_cast<off_t>(address + done));
    if (count == 0) return EIO;
    if (count < 0 && errno != EINTR) return errno;
    if (count > 0) done += count;
  }
  return 0;
}

// Ranks can populate side by side, where fallocate, the way for Linux before 5.14, takes a lock.
void Segment::commit(Address address, size_t bytes) {
  std::byte* start = at(address);
  if (madvise(start, bytes, kPopulateWritable) == 0) return;
  while (fallocate(descriptor_, 0, static_cast<off_t>(address), static_cast<off_t>(bytes)) != 0) {
    if (errno != EINTR) fail("committing " + std::to_string(bytes) + " bytes of shared memory");
  }
}

void Segment::discard(Address address, size_t bytes) { madvise(at(address), bytes, MADV_REMOVE); }

bool Segment::is_present(int rank) const {
  struct flock lock = presence_of(rank);
  return rank == rank_ || (fcntl(descriptor_, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK);
}

void Segment::leave() {
  for (size_t window = 0; window < windows_.size(); ++window) {
    if (!is_own(window)) unmap(window);
  }
  end_presence();
}

void Segment::end_presence() {
  struct flock lock = presence_of(rank_);
  lock.l_type = F_UNLCK;
  fcntl(descriptor_, F_SETLK, &lock);
}

void Segment::watch_forks(Segment* segment, bool is_watched) {
  static std::mutex mutex;
  static auto& watched = *new std::set<Segment*>;  // Tensors may outlive static destructors.
  const auto in_child = [] {
    for (Segment* each : watched) each->become_inherited();
    mutex.unlock();
  };
  [[maybe_unused]] static const int installed =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, in_child);
  const std::lock_guard lock(mutex);
  is_watched ? void(watched.insert(segment)) : void(watched.erase(segment));
}

// Or a worker that zeroes its copy of the model's gradients would zero the rank's.
void Segment::become_inherited() {
  if (std::exchange(is_inherited_, true)) return;
  for (size_t window = 0; window < windows_.size(); ++window) {
    std::byte* start = windows_[window];
    if (!start || !is_own(window)) continue;
    const size_t bytes = window_bytes(window % kWindowsInRegion);
    mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, descriptor_,
         static_cast<off_t>(window) << kWindowBits);
    madvise(start, bytes, MADV_DONTDUMP);
  }
}

}  // namespace bucketred::shm
