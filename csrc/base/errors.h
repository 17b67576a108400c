#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>

namespace torch_pool {

/// A failure that the caller can act on. Whatever threw it is still usable.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A call into the device's driver failed.
class DriverError : public Error {
 public:
  enum class Cause : std::uint8_t { other, out_of_memory, unsupported };

  explicit DriverError(const std::string& message, Cause cause = Cause::other)
      : Error(message), cause_(cause) {}

  [[nodiscard]] Cause cause() const { return cause_; }

 private:
  Cause cause_;
};

/// A pause or resume that cannot be done now, or a use of memory that is paused.
class PauseError : public Error {
 public:
  using Error::Error;
};

/// Memory other than a device's pool has run out: the host's, or that of a fixed pool.
class Exhausted : public Error {
 public:
  Exhausted(const std::string& message, std::size_t requested)
      : Error(message), requested_(requested) {}

  [[nodiscard]] std::size_t requested() const { return requested_; }

 private:
  std::size_t requested_;
};

/// `what`, followed by the system's words for the error number `code`.
inline std::string with_reason(const std::string& what, int code) {
  return what + ": " + std::generic_category().message(code);
}

[[noreturn]] inline void fail_check(const char* file, int line, const char* message) {
  throw std::logic_error("torch_pool internal error at " + std::string(file) + ":" +
                         std::to_string(line) + ": " + message);
}

}  // namespace torch_pool

/// An invariant. Breaking one is a bug in torch_pool, never bad input.
#define TP_CHECK(condition, message) \
  ((condition) ? void() : ::torch_pool::fail_check(__FILE__, __LINE__, message))
