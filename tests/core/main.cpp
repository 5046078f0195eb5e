// core_tests          runs every test
// core_tests NAME...  runs those
// core_tests --list   prints their names
#include <cstdio>
#include <cstdlib>
#include <map>
#include <vector>

#include "check.h"

namespace bucketred::testing {
namespace {

auto& registry() {
  static std::map<std::string, void (*)()> tests;
  return tests;
}

}  // namespace

bool enroll(const char* name, void (*body)()) {
  if (!registry().emplace(name, body).second) fail(name, 0, "two tests have this name");
  return true;
}

void fail(const char* file, int line, const std::string& message) {
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, message.c_str());
  std::_Exit(1);
}

}  // namespace bucketred::testing

int main(int argc, char** argv) {
  const auto& tests = bucketred::testing::registry();
  std::vector<std::string> names(argv + 1, argv + argc);
  const bool lists = names.size() == 1 && names.front() == "--list";
  if (lists || names.empty()) {
    names.clear();
    for (const auto& [name, body] : tests) names.push_back(name);
  }
  for (const std::string& name : names) {
    if (!tests.contains(name)) {
      std::fprintf(stderr, "There is no test named %s. See --list.\n", name.c_str());
      return 2;
    }
    std::puts(name.c_str());
    std::fflush(stdout);
    if (!lists) tests.at(name)();
  }
}
