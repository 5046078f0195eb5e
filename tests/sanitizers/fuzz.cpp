// libFuzzer's way into the decoder that DECODER names. Its first argument is the corpus's folder.
#include <cstdint>
#include <cstdlib>
#include <fstream>

#include "check.h"
#include "decoders.h"

using namespace bucketred::testing;

// An abort, so that libFuzzer keeps the input.
void bucketred::testing::fail(const char* file, int line, const std::string& message) {
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, message.c_str());
  std::abort();
}

static const Decoder* chosen;

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  CHECK(std::getenv("DECODER") && *count > 1);
  chosen = &decoder_named(std::getenv("DECODER"));
  int number = 0;
  for (const std::string& sample : chosen->samples()) {
    std::ofstream((*arguments)[1] + ("/sample" + std::to_string(number++))) << sample;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  chosen->feed(std::string(bytes, bytes + size));
  return 0;
}
