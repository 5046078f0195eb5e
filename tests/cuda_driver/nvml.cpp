// Stands in for libnvidia-ml.so.1. CARDS lists compute capabilities, with 0 for a card that the
// process may not use.
#include <cstdlib>
#include <sstream>
#include <vector>

namespace {
constexpr int kSuccess = 0, kNoPermission = 4;
std::vector<int> cards;
}  // namespace

extern "C" {

int nvmlInit_v2() {
  std::istringstream words(std::getenv("CARDS"));
  for (int card; words >> card;) cards.push_back(card);
  return kSuccess;
}

int nvmlShutdown() {
  cards.clear();
  return kSuccess;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = cards.size();
  return kSuccess;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int** handle) {
  *handle = &cards.at(index);
  return **handle ? kSuccess : kNoPermission;
}

int nvmlDeviceGetCudaComputeCapability(int* handle, int* major, int* minor) {
  *major = *handle / 10;
  *minor = *handle % 10;
  return kSuccess;
}
}
