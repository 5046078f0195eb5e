// Each decoder of core, followed by what relies on its result, as a function of any bytes. The
// seeded tests and libFuzzer both call these. A throw, a failed check or a sanitizer is a finding.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace bucketred::testing {

struct Decoder {
  const char* name;
  bool (*feed)(const std::string& bytes);  // Returns whether they were accepted.
  std::vector<std::string> (*samples)();   // Good inputs to start from.
};

const Decoder& decoder_named(const std::string& name);

}  // namespace bucketred::testing
