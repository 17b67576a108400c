// Guards in one process stand for jobs, so that the sanitizers see all sides. They still meet only
// through the shared folder. tests/sharing/ has real processes.

#include <barrier>
#include <future>
#include <random>

#include "base/on_exit.h"
#include "cooperation/newcomer.h"
#include "guarded.h"
#include "own_folder.h"

namespace torch_pool::testing {
namespace {

/// A cooperating job on a shared device of 256 MiB. Only one thread uses it.
struct Tenant {
  explicit Tenant(
      const std::function<void(Settings&)>& change = [](Settings&) {},
      bool can_hold_threads = true) {
    device->share_with_other_processes("shared");
    Settings settings{.cooperate = true};
    change(settings);
    Runtime runtime;
    runtime.while_others_sleep = [=, lock = gil](const std::function<void()>& step,
                                                 bool /*insists*/) {
      const std::scoped_lock held(*lock);
      if (can_hold_threads) step();
      return can_hold_threads;
    };
    guard = std::make_unique<Guard>(device, settings, Guard::Surroundings{runtime});
    pool().free(pool().allocate({1}).block.start);
  }

  [[nodiscard]] Pool& pool() const { return guard->pool(); }
  /// Allocates blocks of 8 MiB, and marks each.
  void rise(Bytes size) {
    for (Bytes done = 0; done < size; done += 8 * kMiB) {
      const Address start = pool().allocate({8 * kMiB}).block.start;
      const std::scoped_lock held(*gil);
      device->fill(kMain, {start, 1}, ++mark);
      blocks.emplace_back(start, mark);
    }
  }
  /// Checks and frees the latest blocks.
  void fall(Bytes size) {
    for (Bytes done = 0; done < size; done += 8 * kMiB) {
      use(blocks.back().first);
      const std::scoped_lock held(*gil);
      EXPECT_EQ(byte_on(*device, blocks.back().first), blocks.back().second);
      pool().free(blocks.back().first);
      blocks.pop_back();
    }
  }
  /// As the gate would.
  void use(Address block) const {
    guard->watch().note(block);
    guard->cooperation().await_memory({});
  }
  [[nodiscard]] Bytes on_host(std::size_t block) const {
    return pool().demotion().on_host(blocks.at(block).first);
  }
  void step(Bytes size) {
    rise(size);
    fall(size);
  }
  void in_turn(const std::function<void()>& work) const {
    guard->cooperation().enter_scope({});
    work();
    guard->cooperation().leave_scope();
  }

  std::shared_ptr<SimDriver> device = std::make_shared<SimDriver>(device_of(256 * kMiB));
  std::shared_ptr<std::recursive_mutex> gil = std::make_shared<std::recursive_mutex>();
  std::unique_ptr<Guard> guard;
  std::vector<std::pair<Address, std::uint8_t>> blocks;
  std::uint8_t mark = 0;
};

void impatient(Settings& settings) { settings.oom_timeout = 0.2; }

void at_once(int count, const std::function<void(int)>& job) {
  std::vector<std::future<void>> jobs;
  jobs.reserve(static_cast<std::size_t>(count));
  for (int index = 0; index < count; ++index)
    jobs.push_back(std::async(std::launch::async, job, index));
  for (std::future<void>& each : jobs) each.get();
}

TEST(threads_of_jobs_release_idle_memory_and_keep_their_reservations) {
  const OwnFolder folder;
  Tenant holder;
  Tenant borrower;
  std::ignore = holder.guard->reservations().make(32 * kMiB, {}, kMain);
  holder.step(200 * kMiB);
  borrower.rise(208 * kMiB);
  EXPECT_EQ(holder.device->used(), 32 * kMiB);
  EXPECT_THROWS(OutOfMemory, borrower.rise(24 * kMiB), "32.00 MiB reserved; it was asked");
  borrower.fall(208 * kMiB);
  std::ignore = holder.guard->reservations().make(128 * kMiB, Seconds(60), kMain);
}

TEST(threads_of_jobs_get_idle_memory_before_they_spill) {
  const OwnFolder folder;
  Tenant holder;
  Tenant borrower([](Settings& settings) { settings.spill = Quantity{kGiB}; });
  holder.step(200 * kMiB);
  borrower.rise(200 * kMiB);
  EXPECT_EQ(borrower.device->used_on_host(), 0);
  borrower.rise(80 * kMiB);
  EXPECT_EQ(holder.device->used(), 0);
  borrower.fall(280 * kMiB);
}

TEST(threads_of_jobs_leave_a_capture_alone) {
  const OwnFolder folder;
  Tenant holder;
  Tenant borrower(impatient);
  holder.step(200 * kMiB);
  Capture capture(holder.pool(), *holder.device, {1, 0}, {kSide});
  EXPECT_THROWS(OutOfMemory, borrower.rise(200 * kMiB), "was asked");
  std::ignore = holder.pool().allocate({16 * kMiB, {kSide}});
  EXPECT(capture.end());
  borrower.fall(borrower.blocks.size() * 8 * kMiB);
  EXPECT(soon([&] {
    return message_of<OutOfMemory>([&] { return borrower.pool().allocate({200 * kMiB}); }).empty();
  }));
}

TEST(threads_of_jobs_that_peak_at_once_all_finish) {
  const OwnFolder folder;
  std::array<Tenant, 4> tenants;
  at_once(4, [&](int index) {
    Tenant& job = tenants.at(index);
    std::mt19937 random(index);
    job.rise(16 * kMiB);
    for (int step = 0; step < 20; ++step) {
      job.step((12 + (random() % 10)) * 8 * kMiB);
      std::this_thread::sleep_for(std::chrono::milliseconds(random() % 8));
    }
    job.fall(16 * kMiB);
    job.pool().check_invariants();
  });
}

TEST(threads_of_jobs_that_never_pause_still_take_turns) {
  const OwnFolder folder;
  std::array<Tenant, 3> tenants;
  std::array<std::atomic<int>, 3> steps{};
  std::atomic<bool> has_failed{false};
  at_once(3, [&](int index) {
    const OnExit end([&] { has_failed = has_failed || std::uncaught_exceptions() > 0; });
    while (!has_failed && std::ranges::any_of(steps, [](const auto& done) { return done < 5; })) {
      tenants.at(index).step(176 * kMiB);
      ++steps.at(index);
    }
  });
}

/// Each job takes 40% of the device, and only then asks for as much again.
std::size_t failures_after_meeting_halfway(bool can_hold_threads) {
  const OwnFolder folder;
  std::array<Tenant, 2> tenants{Tenant([](Settings&) {}, can_hold_threads),
                                Tenant([](Settings&) {}, can_hold_threads)};
  std::barrier halfway(2);
  std::atomic<std::size_t> failures{0};
  at_once(2, [&](int index) {
    Tenant& job = tenants.at(index);
    job.rise(104 * kMiB);
    halfway.arrive_and_wait();
    failures += message_of<OutOfMemory>([&] { job.rise(104 * kMiB); }).empty() ? 0 : 1;
    EXPECT_EQ(job.pool().stats().demoted_bytes, 0);
    job.fall(job.blocks.size() * 8 * kMiB);
  });
  return failures;
}

TEST(threads_of_jobs_stuck_halfway_up_get_out_by_moving_one_to_the_host) {
  EXPECT_EQ(failures_after_meeting_halfway(true), 0);
}

TEST(threads_of_jobs_stuck_halfway_up_that_cannot_move_lose_only_one) {
  EXPECT_EQ(failures_after_meeting_halfway(false), 1);
}

TEST(threads_of_jobs_alternate_whole_models) {
  const OwnFolder folder;
  std::array<Tenant, 3> tenants;
  at_once(3, [&](int index) {
    Tenant& job = tenants.at(index);
    job.in_turn([&] { job.rise(200 * kMiB); });
    for (int turn = 0; turn < 2; ++turn) {
      job.in_turn([&] {
        EXPECT_EQ(job.pool().stats().demoted_bytes, 0);
        job.step(16 * kMiB);
      });
    }
    job.in_turn([&] { job.fall(200 * kMiB); });
    job.pool().check_invariants();
  });
}

TEST(threads_of_jobs_never_move_memory_inside_a_turn_scope) {
  const OwnFolder folder;
  Tenant holder;
  Tenant borrower(impatient);
  const auto is_refused = [&] {
    return !message_of<OutOfMemory>([&] { return borrower.pool().allocate({100 * kMiB}); }).empty();
  };
  holder.rise(200 * kMiB);
  holder.in_turn([&] { EXPECT(is_refused()); });
  EXPECT(soon([&] { return !is_refused(); }));
  borrower.guard.reset();
  holder.fall(200 * kMiB);
}

TEST(threads_of_jobs_that_are_idle_give_up_the_coldest_and_only_what_is_lacking) {
  const OwnFolder folder;
  Tenant server;
  Tenant borrower;
  server.rise(200 * kMiB);
  for (std::size_t at = 0; at < 12; ++at) server.use(server.blocks[at].first);
  std::ignore = borrower.pool().allocate({104 * kMiB});
  EXPECT(server.device->used_on_host() < 100 * kMiB && server.on_host(12) > 0);
  for (std::size_t at = 0; at < 12; ++at) EXPECT_EQ(server.on_host(at), 0);
  server.use(server.blocks[0].first);
  EXPECT_EQ(server.pool().stats().demoted_bytes, 0);
  server.fall(200 * kMiB);
}

TEST(threads_of_jobs_that_are_busy_and_do_not_fit_together_seldom_switch) {
  const OwnFolder folder;
  std::array<Tenant, 2> tenants;
  std::atomic<int> last{0};
  std::atomic<int> switches{0};
  std::atomic<bool> has_failed{false};
  const Instant began = Instant::clock::now();
  at_once(2, [&](int index) {
    const OnExit end([&] { has_failed = has_failed || std::uncaught_exceptions() > 0; });
    Tenant& job = tenants.at(index);
    job.rise(160 * kMiB);
    while (!has_failed && switches < 3) {
      job.step(32 * kMiB);
      switches += last.exchange(index + 1) == 2 - index ? 1 : 0;
    }
    job.fall(160 * kMiB);
  });
  EXPECT(Instant::clock::now() - began >=
         kCooperation.slices_per_stay * kCooperation.shortest_slice);
}

TEST(a_job_that_starts_gets_idle_memory_only_if_the_device_is_nearly_full) {
  const OwnFolder folder;
  Tenant holder;
  SimDriver newcomer(device_of(256 * kMiB));
  newcomer.share_with_other_processes("shared");
  holder.step(96 * kMiB);
  make_room_for_context(newcomer);
  EXPECT(holder.device->used() >= 96 * kMiB);
  holder.step(232 * kMiB);
  make_room_for_context(newcomer);
  EXPECT(soon([&] { return holder.device->used() == 0; }));
}

}  // namespace
}  // namespace torch_pool::testing
