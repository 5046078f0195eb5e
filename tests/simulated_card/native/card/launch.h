// The race checker. Kernels run at once, and this says whether a real card could have run two of
// them in the other order, to another result.
#pragma once

#include <memory>

#include "card/clock.h"

namespace simulated_card {

// One kernel, copy or collective. It is counted under `total`.
class Launch {
 public:
  Launch(Stream stream, const char* total, const std::string& name);

  // Call it before the bytes are used. It throws unless they lie in one block.
  void touch(Span span, bool writes) const;

  Moment moment() const { return moment_; }
  std::string describe() const;

 private:
  Moment moment_;
  std::shared_ptr<const std::string> name_;
};

}  // namespace simulated_card
