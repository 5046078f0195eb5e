// What the cards have counted, and the faults that they have found.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace simulated_card {

// Adds one to `total`, and to "`total`: `detail`" if there is a detail.
void count(const char* total, const std::string& detail = {});
std::map<std::string, int64_t> take_counts();

// Also prints it, in case the process never gets to ask.
void report(const std::string& text);
std::vector<std::string> take_reports();
void fail_process_if_reported();

// With SIMULATED_CARD_TRACE set, the callers in bucketred's extension, for addr2line.
std::string native_callers();

}  // namespace simulated_card
