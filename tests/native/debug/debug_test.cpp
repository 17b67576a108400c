#include "debug/debug_allocator.h"
#include "rig.h"

namespace torch_pool::testing {
namespace {

/// A program in the debugging mode, whose streams lag.
struct Debugged : Rig {
  Debugged() : Rig(256 * kMiB) {}

  const Site& at(const std::string& text, Site::Kind kind = Site::Kind::own_operator) {
    return sites.emplace_back(kind, text);
  }
  Address empty(Bytes size, Stream stream = kMain) {
    return debugger.allocate({size, {stream}}, {&at("empty.py:1")}).block.start;
  }
  /// Code at `site` is given the tensor, and fills `size` bytes from `offset` on.
  void write(const Site& site, Address tensor, Stream stream = kMain, int offset = 0,
             Bytes size = 1) {
    debugger.begin(site, stream, std::array{DebugAllocator::Operand{tensor}});
    device->fill(stream, {tensor + static_cast<Bytes>(offset), size}, 7);
  }
  Address written(Bytes size, Stream stream = kMain) {
    const Address tensor = empty(size, stream);
    write(at("fill.py:2"), tensor, stream, 0, size);
    return tensor;
  }
  void wait(Stream waiter, Stream other) {
    device->stream_wait(waiter, Event(*device, device->record_event(other)).handle());
    clocks.record(1, {0, other});
    clocks.stream_waits({0, waiter}, 1);
  }
  /// A tensor of the main stream is used on the side stream.
  Address lent(Bytes size = kKiB) {
    const Address tensor = written(size);
    wait(kSide, kMain);
    write(at("side.py:3"), tensor, kSide);
    return tensor;
  }
  std::string report() {
    debugger.check_all();
    device->synchronize();
    return debugger.take_report().value_or("");
  }

  std::deque<Site> sites;
  Runtime runtime;
  StreamClocks clocks;
  DebugAllocator debugger{pool, runtime, clocks};
};

bool says(const std::string& text, std::initializer_list<const char*> parts) {
  return std::ranges::all_of(parts, [&](auto part) { return text.find(part) != text.npos; });
}

TEST(one_byte_outside_a_tensor_is_reported_once_with_its_lines) {
  for (const int size : {1, 511, 512, 4001, 1 << 20, 3 << 20}) {
    for (const int offset : {-1, -512, size, size + 511}) {
      Debugged job;
      const Address tensor = job.written(static_cast<Bytes>(size));
      EXPECT(job.report().empty());
      job.write(job.at("kernel.py:9", Site::Kind::launch), tensor, kMain, offset);
      job.write(job.at("innocent.py:10"), tensor);
      const std::string text = job.report();
      EXPECT(
          says(text, {offset < 0 ? "before the start" : "past the end", "allocated at empty.py:1",
                      "launched at kernel.py:9", ("of " + std::to_string(size) + " byte").c_str(),
                      ("offset " + std::to_string(offset) + ".").c_str()}));
      EXPECT(job.report().empty());
    }
  }
}

TEST(an_overrun_is_found_before_the_next_writer_and_before_its_memory_is_reused) {
  Debugged job;
  const Address tensor = job.empty(100);
  job.write(job.at("operator.py:4"), tensor, kMain, 100);
  job.write(job.at("innocent.py:5"), tensor, kMain, 0);
  EXPECT(says(job.report(), {"last written at operator.py:4"}));
  job.write(job.at("operator.py:6"), tensor, kMain, 100);
  EXPECT(job.debugger.free(tensor));
  EXPECT(job.written(100) == tensor);
  EXPECT(says(job.report(), {"last written at operator.py:6"}));
}

TEST(the_next_operator_checks_what_a_kernel_was_given) {
  Debugged job;
  const Address tensor = job.empty(100);
  const Address other = job.empty(100);
  job.write(job.at("kernel.py:9", Site::Kind::launch), tensor, kMain, 100);
  job.write(job.at("other.py:10"), other);
  job.device->synchronize();
  EXPECT(says(job.debugger.take_report().value_or(""), {"kernel.py:9"}));
}

TEST(a_copy_that_overruns_both_of_its_tensors_is_found) {
  Debugged job;
  const Address from = job.written(512);
  const Address to = job.empty(512);
  job.device->copy(kMain, to, {from, 516});
  EXPECT(says(job.report(), {"offset 512."}));
}

TEST(new_and_freed_memory_is_poison) {
  Debugged job;
  EXPECT(job.debugger.free(job.written(kKiB)));
  const Address tensor = job.empty(kKiB);
  EXPECT_EQ(byte_on(*job.device, tensor + 1023), kPoison);
  job.write(job.at("pointer.py:5", Site::Kind::pointer), tensor);
  EXPECT(job.debugger.free(tensor));
  std::ignore = job.written(kKiB);
  EXPECT_EQ(byte_on(*job.device, tensor), kPoison);
}

TEST(the_quarantine_is_bounded_and_makes_way) {
  Debugged job;
  const auto expose_and_free = [&](Bytes size) {
    const Address tensor = job.empty(size);
    job.write(job.at("pointer.py:5", Site::Kind::pointer), tensor);
    EXPECT(job.debugger.free(tensor));
  };
  for (int round = 0; round < 40; ++round) expose_and_free(kMiB);
  EXPECT_LE(job.pool.live_bytes(), kDebug.least_quarantine);
  job.set_limit(64 * kMiB);
  expose_and_free(40 * kMiB);
  expose_and_free(40 * kMiB);
  job.debugger.empty_quarantine();
  EXPECT_EQ(job.pool.live_bytes(), 0);
}

TEST(reuse_beside_another_stream_is_a_race_however_fast_that_was) {
  for (const bool has_finished : {false, true}) {
    Debugged job;
    EXPECT(job.debugger.free(job.lent()));
    if (has_finished) job.device->synchronize();  // The program does not know of it.
    job.write(job.at("reuse.py:6"), job.empty(2 * kKiB));
    EXPECT(says(job.report(),
                {"stream 0x65 at side.py:3", "the default stream at reuse.py:6", "record_stream"}));
    std::ignore = job.written(kKiB);
    EXPECT(job.report().empty());
  }
}

TEST(a_new_tensor_that_another_stream_uses_too_early_is_a_race) {
  Debugged job;
  EXPECT(job.debugger.free(job.written(kKiB)));
  job.write(job.at("early.py:7"), job.empty(kKiB), kSide);
  EXPECT(says(job.report(), {"the default stream at fill.py:2", "stream 0x65 at early.py:7"}));
}

TEST(any_wait_before_the_first_use_prevents_a_race) {
  const std::vector<std::function<void(Debugged&)>> waits{
      [](Debugged& job) { job.wait(kMain, kSide); },
      [](Debugged& job) { job.wait(kThird, kSide), job.wait(kMain, kThird); },
      [](Debugged& job) { job.clocks.host_waits_for_stream({0, kSide}); },
      [](Debugged& job) { job.clocks.host_waits_for_device(0); },
      [](Debugged& job) { job.clocks.record(2, {0, kSide}), job.clocks.host_waits_for_event(2); }};
  for (const auto& wait : waits) {
    Debugged job;
    EXPECT(job.debugger.free(job.lent()));
    const Address next = job.empty(kKiB);
    wait(job);
    job.write(job.at("reuse.py:6"), next);
    EXPECT(job.report().empty());
  }
}

TEST(a_wait_that_comes_before_the_last_use_prevents_nothing) {
  Debugged job;
  const Address tensor = job.lent();
  job.wait(kMain, kSide);
  job.write(job.at("again.py:4"), tensor, kSide);
  EXPECT(job.debugger.free(tensor));
  std::ignore = job.written(kKiB);
  EXPECT(says(job.report(), {"again.py:4"}));
}

TEST(a_recorded_stream_is_no_race_and_still_reads_the_right_bytes) {
  Debugged job;
  const Address tensor = job.lent();
  job.write(job.at("pointer.py:5", Site::Kind::pointer), tensor);
  EXPECT(job.debugger.record_stream(tensor, *job.device, kThird));
  EXPECT(job.debugger.record_stream(tensor, *job.device, kSide));
  job.wait(kMain, kSide);
  job.write(job.at("again.py:4"), tensor, kSide);
  EXPECT(job.debugger.free(tensor));
  std::ignore = job.written(kKiB);
  EXPECT(job.report().empty());
  EXPECT_EQ(byte_on(*job.device, tensor + 1), 7);
}

TEST(small_and_large_tensors_never_race) {
  Debugged job;
  EXPECT(job.debugger.free(job.lent(4 * kMiB)));
  std::ignore = job.written(kKiB);
  EXPECT(job.report().empty());
}

TEST(poison_never_lands_on_what_another_stream_has_written) {
  Debugged job;
  const Address tensor = job.empty(kKiB);
  job.write(job.at("side.py:3"), tensor, kSide);
  job.device->advance(kSide, 100);
  EXPECT_EQ(byte_on(*job.device, tensor), 7);
}

TEST(a_pause_that_discards_raises_no_alarm_and_no_fault) {
  Debugged job;
  const Address kept = job.written(kMiB);
  const Address freed = job.written(kMiB);
  job.pool.pause(nullptr, Contents::discard);
  EXPECT(job.debugger.free(freed));
  EXPECT(job.report().empty());
  job.pool.resume(nullptr);
  job.write(job.at("refill.py:8"), kept);
  EXPECT(job.report().empty());
}

TEST(a_stream_that_may_be_destroyed_is_not_touched_later) {
  Debugged job;
  const Stream external = job.device->create_external_stream();
  const Address own = job.empty(kKiB, external);
  const Address guarded = job.empty(kKiB);
  job.write(job.at("kernel.py:9", Site::Kind::launch), guarded, external);
  job.device->synchronize();
  job.device->destroy_stream(external);
  EXPECT(!job.debugger.free(own));
  EXPECT(job.pool.free(own));
  EXPECT(job.debugger.free(guarded));
  std::ignore = job.written(kKiB);
  EXPECT(job.report().empty());
}

TEST(a_tensor_of_a_graph_starts_its_block_and_is_left_alone_after_the_capture) {
  Debugged job;
  job.debugger.before_capture(kSide);
  Capture capture(job, {1, 0});
  const Address tensor = job.empty(100, kSide);
  EXPECT(capture.end());
  EXPECT(job.pool.is_private(tensor));
  job.device->fill(kSide, {tensor, 512}, 7);  // Another graph of that pool.
  EXPECT(job.report().empty());
  EXPECT(job.debugger.free(tensor));
  EXPECT(job.report().empty());
}

}  // namespace
}  // namespace torch_pool::testing
