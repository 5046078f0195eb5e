// A registry of tests and two checks. A failed check ends the process, from any thread, so that
// simulated ranks never wait for one that has given up.
#pragma once

#include <sstream>
#include <string>
#include <type_traits>

namespace bucketred::testing {

bool enroll(const char* name, void (*body)());

[[noreturn]] void fail(const char* file, int line, const std::string& message);

template <typename T>
std::string show(const T& value) {
  std::ostringstream text;
  if constexpr (requires { text << value; }) {
    text << value;
  } else {
    text << '{';
    for (const auto& item : value) text << ' ' << show(item);
    text << " }";
  }
  return text.str();
}

template <typename T>
void check_equal(const char* file, int line, const char* text, const T& actual,
                 const std::type_identity_t<T>& expected) {
  if (actual == expected) return;
  fail(file, line, text + ("\n  actual:   " + show(actual) + "\n  expected: " + show(expected)));
}

}  // namespace bucketred::testing

#define TEST(name)                                                                                \
  static void name();                                                                             \
  [[maybe_unused]] static const bool name##_enrolled = ::bucketred::testing::enroll(#name, name); \
  static void name()

#define CHECK(...) \
  ((__VA_ARGS__) ? void() : ::bucketred::testing::fail(__FILE__, __LINE__, #__VA_ARGS__))

// The expected value may be a braced list.
#define CHECK_EQ(actual, ...) \
  ::bucketred::testing::check_equal(__FILE__, __LINE__, #actual, actual, __VA_ARGS__)
