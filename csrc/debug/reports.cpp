#include "debug/reports.h"

namespace torch_pool {
namespace {

std::string bytes_text(Bytes size) {
  return std::to_string(size) + (size == 1 ? " byte" : " bytes");
}

std::string stream_text(Stream stream) {
  return stream == Stream{} ? "the default stream"
                            : "stream " + format_address(Address{raw(stream)});
}

const char* role_of(const Site& writer) {
  if (writer.kind == Site::Kind::pointer) return "Its address was taken at ";
  return writer.kind == Site::Kind::own_operator ? "It was last written at "
                                                 : "The kernel was launched at ";
}

}  // namespace

std::string describe(const Damage& damage) {
  const Range tensor = damage.zones.tensor;
  const Site* const writer = site_in(damage.zones, kWrittenAt);
  const Site* const taker = site_in(damage.zones, kTakenAt);
  const auto offset = static_cast<std::ptrdiff_t>(damage.address - tensor.start);
  std::string text =
      std::string("A kernel wrote ") + (offset < 0 ? "before the start" : "past the end") +
      " of a tensor of " + bytes_text(tensor.size) + ", at byte offset " + std::to_string(offset) +
      ".\n  The tensor was allocated at " + site_in(damage.zones, kAllocatedAt)->text;
  if (writer != nullptr) text += "\n  " + (role_of(*writer) + writer->text);
  if (taker != nullptr && taker != writer) {
    text += "\n  Its address may have been kept since " + taker->text;
  }
  return text;
}

std::string describe(const Race& race) {
  const auto lines = [](const std::string& name, const TensorUse& use) {
    return "\n  The " + name + " tensor has " + bytes_text(use.size) + ", and was allocated at " +
           use.allocated_at->text + "\n  It is used on " + stream_text(use.stream) + " at " +
           use.site->text;
  };
  const std::string earlier = stream_text(race.earlier.stream);
  const std::string wait =
      stream_text(race.later.stream) + " wait for " + earlier + " before it uses the new tensor.";
  return "A tensor was freed while " + earlier + " may still use it, and " +
         stream_text(race.later.stream) + " uses a new one that can get the same memory." +
         lines("freed", race.earlier) + lines("new", race.later) +
         (race.earlier.stream == race.owner
              ? "\nMake "
              : "\nCall record_stream() on the first tensor before it is freed, or make ") +
         wait;
}

}  // namespace torch_pool
