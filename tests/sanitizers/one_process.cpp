#include "one_process.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdarg>
#include <list>
#include <mutex>
#include <string>

#include "check.h"
#include "kernels/sum.h"

namespace bucketred::testing {
namespace {

struct Mapping {
  ino_t file;
  off_t offset;
  void* start;
  int users;
};

std::mutex mappings_mutex;
std::list<Mapping> mappings;

}  // namespace

int reopen(int descriptor) {
  return open(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), O_RDWR);
}

extern "C" {

decltype(mmap) __real_mmap;
decltype(munmap) __real_munmap;
decltype(fcntl) __real_fcntl;

void* __wrap_mmap(void* hint, size_t bytes, int access, int flags, int descriptor, off_t offset) {
  struct stat file;
  CHECK(flags == MAP_SHARED && fstat(descriptor, &file) == 0);
  const std::lock_guard lock(mappings_mutex);
  for (Mapping& known : mappings) {
    if (known.file == file.st_ino && known.offset == offset) return ++known.users, known.start;
  }
  void* start = __real_mmap(hint, bytes, access, flags, descriptor, offset);
  mappings.push_back({file.st_ino, offset, start, 1});
  return start;
}

int __wrap_munmap(void* start, size_t bytes) {
  const std::lock_guard lock(mappings_mutex);
  const auto known = std::ranges::find(mappings, start, &Mapping::start);
  if (--known->users > 0) return 0;
  mappings.erase(known);
  return __real_munmap(start, bytes);
}

int __wrap_fcntl(int descriptor, int command, ...) {
  va_list rest;
  va_start(rest, command);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  command = command == F_SETLK ? F_OFD_SETLK : command == F_GETLK ? F_OFD_GETLK : command;
  return __real_fcntl(descriptor, command, argument);
}
}

}  // namespace bucketred::testing

// The product's sum keeps no state, needs ATen, and has vector accesses that TSan may not see.
namespace bucketred::kernels {

Instructions best_instructions() { return Instructions::portable; }

void sum(Type, std::span<const Addend> addends, std::span<void* const> targets, size_t bytes,
         Instructions) {
  const Addend *first = addends.data(), *last = first + addends.size();
  for (size_t at = 0; at < bytes / sizeof(double); ++at) {
    double total = 0;
    for (const Addend* each = first; each != last; ++each) {
      total += static_cast<const double*>(each->values)[at] * each->scale;
    }
    for (void* target : targets) static_cast<double*>(target)[at] = total;
  }
}

}  // namespace bucketred::kernels
