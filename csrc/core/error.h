#pragma once

#include <stdexcept>
#include <string>

namespace bucketred {

// The one exception that the reducer throws. The bindings turn each kind into its Python class.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    usage,
    mismatch,
    out_of_step,  // Also a MismatchError, but collectives may be left unmatched.
    step_aborted,
    peer_lost,
    too_few,  // Also a PeerLost. The ranks that are left can still do all but train.
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

  // Whether all ranks throw it at the same point, and so are still in step.
  bool is_agreed() const { return kind_ == Kind::mismatch || kind_ == Kind::step_aborted; }

  // Whether the group's communicators can no longer be used.
  bool is_fatal() const { return kind_ == Kind::peer_lost || kind_ == Kind::out_of_step; }

 private:
  Kind kind_;
};

}  // namespace bucketred
