#include "card/findings.h"

#include <Python.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <unistd.h>

#include <algorithm>
#include <span>
#include <sstream>
#include <utility>

#include "card/process.h"

namespace simulated_card {
namespace {

constexpr size_t kMostReports = 20;
constexpr int kExitCodeAfterReports = 70;

struct Findings {
  std::map<std::string, int64_t> counts;
  std::vector<std::string> reports;
};

bool is_tracing() {
  static const bool answer = getenv("SIMULATED_CARD_TRACE") != nullptr;
  return answer;
}

// dladdr searches all of a library's symbols, so its answers are kept.
const Dl_info& file_of(void* address) {
  const auto lock = lock_cards();
  const auto [found, is_new] = immortal<std::map<void*, Dl_info>>().try_emplace(address);
  if (is_new) dladdr(address, &found->second);
  return found->second;
}

// This is what faulthandler calls. It needs no GIL.
void print_python_stack() {
  using Dump = void (*)(int, PyThreadState*);
  const auto dump = reinterpret_cast<Dump>(dlsym(RTLD_DEFAULT, "_Py_DumpTraceback"));
  PyThreadState* const thread = Py_IsInitialized() ? PyGILState_GetThisThreadState() : nullptr;
  if (dump && thread) dump(STDERR_FILENO, thread);
}

}  // namespace

void count(const char* total, const std::string& detail) {
  const auto lock = lock_cards();
  auto& counts = immortal<Findings>().counts;
  ++counts[total];
  if (!detail.empty()) ++counts[total + (": " + detail)];
}

std::map<std::string, int64_t> take_counts() {
  const auto lock = lock_cards();
  return std::exchange(immortal<Findings>().counts, {});
}

void report(const std::string& text) {
  const auto lock = lock_cards();
  auto& reports = immortal<Findings>().reports;
  if (reports.size() == kMostReports || std::ranges::count(reports, text) > 0) return;
  reports.push_back(text);
  fprintf(stderr, "simulated card: %s\n", text.c_str());
  if (is_tracing()) print_python_stack();
}

std::vector<std::string> take_reports() {
  const auto lock = lock_cards();
  return std::exchange(immortal<Findings>().reports, {});
}

void fail_process_if_reported() {
  const std::vector<std::string> reports = take_reports();
  if (reports.empty()) return;
  fprintf(stderr, "simulated card: this process fails, because of these reports:\n");
  for (const std::string& text : reports) fprintf(stderr, "  %s\n", text.c_str());
  fflush(nullptr);
  _exit(kExitCodeAfterReports);
}

std::string native_callers() {
  if (!is_tracing()) return {};
  void* frames[128];
  const int depth = backtrace(frames, std::size(frames));
  std::ostringstream text;
  for (void* frame : std::span(frames, depth)) {
    const Dl_info& file = file_of(frame);
    if (!file.dli_fname || !std::string_view(file.dli_fname).ends_with("-cpu.so")) continue;
    if (text.tellp() == 0) text << " from " << file.dli_fname << std::hex << std::showbase;
    text << ' ' << static_cast<char*>(frame) - static_cast<char*>(file.dli_fbase) - 1;
  }
  return text.str();
}

}  // namespace simulated_card
