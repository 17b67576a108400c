#include <filesystem>
#include <fstream>

#include "rig.h"
#include "trace/trace_writer.h"

namespace torch_pool::testing {
namespace {

/// Records what `job` does, and reads it back.
template <typename Job>
Trace recorded(Rig& rig, Bytes largest_file, const Job& job) {
  const auto path = std::filesystem::temp_directory_path() / ("trace-" + std::to_string(getpid()));
  rig.pool.observation().exchange_journal(std::make_shared<TraceWriter>(path, largest_file));
  job();
  rig.pool.observation().exchange_journal(nullptr);
  const std::string text(std::istreambuf_iterator<char>(std::ifstream(path).rdbuf()), {});
  std::filesystem::remove(path);
  return parse_trace(text);
}

TEST(a_recording_starts_with_what_is_live_and_has_every_kind_of_event) {
  Rig rig(kGiB);
  const Range early = rig.use(1000);
  const Trace trace = recorded(rig, kLargestTrace, [&] {
    rig.also_use(rig.use(5, kSide), kThird);
    rig.free(early);
    rig.pool.observation().mark_step();
    rig.pool.trim({});
  });
  std::string letters;
  for (const TraceEvent& event : trace.events) {
    letters += kEventLetters[static_cast<std::size_t>(event.kind)];
  }
  EXPECT(letters == "aaufse" && trace.peak_live == 1005 && trace.streams == 3 && !trace.is_cut);
}

TEST(threads_that_outrun_the_disk_lose_no_event) {
  Rig rig(kGiB);
  const Trace trace = recorded(rig, kLargestTrace, [&] {
    for (int round = 0; round < 200'000; ++round) rig.free(rig.allocate(512));
  });
  EXPECT_EQ(trace.events.size(), 400'000);
}

}  // namespace
}  // namespace torch_pool::testing
