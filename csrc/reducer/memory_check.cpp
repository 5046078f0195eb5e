#include "reducer/memory_check.h"

#include "core/error.h"

namespace bucketred {

bool MemoryCheck::agree(ControlChannel& channel) {
  if (has_failed()) return false;
  uint64_t failed[] = {error_ != nullptr};
  channel.all_reduce_or({"the check for a lack of memory"}, failed);
  if (!failed[0]) return true;

  constexpr size_t kLongestDetail = 400;
  std::string mine;
  try {
    if (error_) std::rethrow_exception(error_);
  } catch (const c10::Error& error) {
    mine = error.what_without_backtrace();
    mine = "(" + mine.substr(0, std::min(mine.find('\n'), kLongestDetail)) + ")";
  }
  for (const Answer& answer :
       all_gather_bytes_by_label(channel, {"the report of a lack of memory"}, mine)) {
    if (answer.text.empty() || has_failed()) continue;
    cause_ = "bucketred ran out of memory on " + name_ranks(answer.ranks) + " " + answer.text;
  }
  return false;
}

void MemoryCheck::check(const char* consequence) const {
  if (has_failed()) throw Error(Error::Kind::step_aborted, cause_ + ". " + consequence);
  if (error_) std::rethrow_exception(error_);  // The others have not been told.
}

}  // namespace bucketred
