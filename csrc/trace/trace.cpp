#include "trace/trace.h"

#include <algorithm>
#include <charconv>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "base/errors.h"

namespace torch_pool {
namespace {

constexpr std::string_view kVersionLabel = "# torch_pool trace, version ";
constexpr Bytes kMostLive = Bytes{1} << 62U;
constexpr std::string_view kBlanks = " \t\r";

/// Printable and short, whatever the file holds.
std::string quote(std::string_view word) {
  std::string text(word.substr(0, 32));
  std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
  return "'" + text + (word.size() > text.size() ? "...'" : "'");
}

class Parser {
 public:
  explicit Parser(int version) : version_(version) {}

  void read_line(std::string_view line) {
    if (line.size() > kLongestLine)
      throw Error("longer than " + std::to_string(kLongestLine) + " bytes");
    rest_ = line.substr(0, line.find('#'));
    const std::string_view kind = next_word();
    if (kind.empty()) return;
    trace_.events.push_back(read_event(kind));
    if (const std::string_view extra = next_word(); !extra.empty()) {
      throw Error("unexpected " + quote(extra) + " after the event");
    }
  }

  Trace finish() {
    trace_.allocations = sizes_.size();
    trace_.streams = static_cast<std::uint32_t>(streams_.size());
    return std::move(trace_);
  }

 private:
  TraceEvent read_event(std::string_view kind) {
    using Kind = TraceEvent::Kind;
    if (kind == "s") return {Kind::step};
    if (kind == "e" && version_ < 2) {
      throw Error("event 'e' needs a first line of '" + std::string(kVersionLabel) + "2'");
    }
    if (kind == "e") return {Kind::empty_cache};
    if (kind == "a") {
      const Bytes size = read_number("a size in bytes");
      if (size > kMostLive - live_) throw Error("the size is too large");
      sizes_.emplace_back(size);
      live_ += size;
      trace_.peak_live = std::max(trace_.peak_live, live_);
      return {Kind::allocate, read_stream(), sizes_.size() - 1, size};
    }
    if (kind != "f" && kind != "u") {
      throw Error("unknown event " + quote(kind) +
                  (version_ < 2 ? "; expected a, f, u or s" : "; expected a, f, u, s or e"));
    }
    const std::size_t number = read_number("the number of an allocation");
    const auto name = [&] { return "allocation " + std::to_string(number); };
    if (number >= sizes_.size()) throw Error(name() + " has not been made");
    const std::optional<Bytes> size = sizes_[number];
    if (!size) throw Error(name() + " was freed already");
    if (kind == "u") return {Kind::use, read_stream(), number, *size};
    sizes_[number].reset();
    live_ -= *size;
    return {Kind::free, 0, number, *size};
  }

  std::uint32_t read_stream() {
    const auto index = static_cast<std::uint32_t>(streams_.size());
    const auto entry = streams_.try_emplace(read_number("a stream"), index).first;
    if (streams_.size() > kMostStreams) {
      throw Error("more than " + std::to_string(kMostStreams) + " streams");
    }
    return entry->second;
  }

  std::uint64_t read_number(const char* meaning) {
    const std::string_view word = next_word();
    std::uint64_t value = 0;
    const char* last = std::to_address(word.end());
    const auto [end, error] = std::from_chars(std::to_address(word.begin()), last, value);
    if (error == std::errc() && end == last) return value;
    throw Error(std::string("expected ") + meaning + ", found " +
                (word.empty() ? "the end of the line" : quote(word)));
  }

  std::string_view next_word() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(kBlanks), rest_.size()));
    const std::string_view word = rest_.substr(0, rest_.find_first_of(kBlanks));
    rest_.remove_prefix(word.size());
    return word;
  }

  int version_;
  Trace trace_;
  std::string_view rest_;
  std::vector<std::optional<Bytes>> sizes_;  ///< Empty once freed.
  std::unordered_map<std::uint64_t, std::uint32_t> streams_{{0, 0}};
  Bytes live_ = 0;
};

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

/// A file with no version is of the first.
int version_of(std::string_view header) {
  if (!header.starts_with(kVersionLabel)) return 1;
  header.remove_prefix(kVersionLabel.size());
  const std::string_view version = header.substr(0, header.find_first_of(", \t\r\n"));
  if (version == "1" || version == "2") return version[0] - '0';
  throw Error("the trace has format version " + quote(version) +
              ", and this release reads versions 1 and 2; upgrade torch_pool");
}

}  // namespace

Trace parse_trace(std::string_view text) {
  const std::string_view content = trimmed(text);
  const int version = version_of(content);
  const std::string recording = std::string(kVersionLabel) + std::to_string(version) + ", recorded";
  const bool is_cut =
      content.starts_with(recording) && text.rfind("\n# end") == std::string_view::npos;
  // Half a line could pass for a whole one, with a shorter number.
  if (is_cut) text = text.substr(0, text.rfind('\n') + 1);
  Parser parser(version);
  for (std::size_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    try {
      parser.read_line(line);
    } catch (const Error& error) {
      throw Error("line " + std::to_string(number) + ": " + error.what());
    }
  }
  Trace trace = parser.finish();
  trace.is_cut = is_cut;
  if (trace.allocations == 0) throw Error("the trace has no allocations");
  return trace;
}

}  // namespace torch_pool
