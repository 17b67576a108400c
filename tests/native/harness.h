#pragma once

// Just enough to register and assert. pytest does the rest, so the tests build offline.

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <sstream>
#include <string>
#include <thread>

#ifdef __SANITIZE_ADDRESS__
extern "C" std::size_t __sanitizer_get_current_allocated_bytes();
#endif

namespace torch_pool::testing {

#ifdef __SANITIZE_ADDRESS__
/// AddressSanitizer has a heap of its own, which the C library's function of this name cannot see.
inline auto mallinfo2() {
  struct Heap {
    std::size_t uordblks;
  };
  return Heap{__sanitizer_get_current_allocated_bytes()};
}
#endif

/// It derives from nothing, so that no handler in the code under test can swallow it.
struct Failure {
  std::string message;
};

bool add_test(const char* name, void (*body)()) noexcept;

[[noreturn]] inline void fail(const std::string& message) {
  throw Failure{message};  // NOLINT(bugprone-std-exception-baseclass)
}

inline void expect(bool holds, const std::string& text, const char* file, int line) {
  if (!holds) fail(std::string(file) + ":" + std::to_string(line) + ": " + text);
}

template <typename Compare, typename Left, typename Right>
void compare(const Left& left, const Right& right, const char* text, const char* file, int line) {
  using Common = std::common_type_t<Left, Right>;
  if (Compare{}(static_cast<Common>(left), static_cast<Common>(right))) return;
  std::ostringstream values;
  values << text << " with " << left << " and " << right;
  expect(false, values.str(), file, line);
}

/// The message of the `Exception` that `step` throws, or an empty text.
template <typename Exception, typename Step>
std::string message_of(const Step& step) {
  try {
    static_cast<void>(step());
  } catch (const Exception& error) {
    return error.what();
  }
  return {};
}

inline std::uint64_t from_environment(const char* name, std::uint64_t usual) {
  const char* given = std::getenv(name);
  return given != nullptr ? std::stoull(given) : usual;
}

/// Waits for another thread to bring something about. False if a minute was not enough.
inline bool comes_true(const std::function<bool()>& condition) {
  for (int tried = 0; tried < 60'000 && !condition(); ++tried) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return condition();
}

}  // namespace torch_pool::testing

#define TEST(name)                                                           \
  void name();                                                               \
  const bool name##_added = ::torch_pool::testing::add_test(#name, &(name)); \
  void name()

#define EXPECT(condition) \
  ::torch_pool::testing::expect(static_cast<bool>(condition), #condition, __FILE__, __LINE__)
#define EXPECT_EQ(a, b) \
  ::torch_pool::testing::compare<std::equal_to<>>(a, b, #a " == " #b, __FILE__, __LINE__)
#define EXPECT_LE(a, b) \
  ::torch_pool::testing::compare<std::less_equal<>>(a, b, #a " <= " #b, __FILE__, __LINE__)
/// The expression throws `Exception`, and the message contains `words`.
#define EXPECT_THROWS(Exception, expression, words)                                              \
  EXPECT(::torch_pool::testing::message_of<Exception>([&] { return expression; }).find(words) != \
         std::string::npos)
