// Two pools stand for two processes. The pages still travel through a real keeper, which needs
// `python3`.

#include <sys/wait.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <random>

#include "rig.h"
#include "share/imports.h"
#include "share/offers.h"

namespace torch_pool::testing {
namespace {

std::string keeper_script() {
  return std::filesystem::path(__FILE__).parent_path() / "../../../torch_pool/_core/keeper.py";
}

struct Pair {
  struct Sent {
    std::string handle;
    Bytes offset = 0;
  };

  Sent send(Range block) {
    const Share share = sender.pool.exports().share(block.start).value_or(Share{});
    return {offers->offer(sender.pool.exports(), share).encode(), block.start - share.memory.start};
  }
  std::shared_ptr<void> open(const Sent& sent) { return imports.open(receiver.pool, sent.handle); }

  /// Frees the block, and returns what the receiver has left once the sender has emptied its cache.
  std::size_t left_after_release(Range block) {
    sender.free(block);
    sender.pool.trim({});
    return receiver.device->resources();
  }
  int calls_of(std::string_view name, const std::function<void()>& step) const {
    int calls = 0;
    receiver.device->set_saboteur([&](std::string_view call) { calls += call == name ? 1 : 0; });
    step();
    receiver.device->set_saboteur({});
    return calls;
  }
  std::uint8_t first_byte(const Sent& sent) {
    const std::shared_ptr<void> base = open(sent);
    return byte_on(*receiver.device, from_pointer<Address>(base.get()) + sent.offset);
  }
  Sent send_stamped(Range block, std::uint8_t value) {
    sender.device->fill(kMain, {block.start, 1}, value);
    sender.device->synchronize();
    return send(block);
  }

  std::atomic<int> waits{0};
  ShareRuntime runtime{{"python3", "-S", keeper_script()},
                       [this](const std::function<void()>& step) {
                         ++waits;
                         step();
                       }};
  Rig sender{kGiB, {.page_size = 2 * kMiB}};
  Rig receiver{kGiB};
  Imports imports{runtime};
  std::unique_ptr<Offers> offers = std::make_unique<Offers>(runtime);
};

TEST(a_receiver_maps_only_the_pages_of_the_block) {
  Pair pair;
  const Range before = pair.sender.use(21 * kMiB);
  const Range block = pair.sender.use(300 * kMiB);
  const Range after = pair.sender.use(50 * kMiB);
  pair.sender.device->fill(kMain, {block.start + (block.size - 1), 1}, 7);
  pair.sender.device->synchronize();
  const Pair::Sent sent = pair.send(block);
  std::shared_ptr<void> base = pair.open(sent);
  EXPECT(pair.open(sent) == base);
  EXPECT_EQ(pair.receiver.device->resources(), 2 * 151 + 1);

  const Address there = from_pointer<Address>(base.get()) + sent.offset;
  EXPECT_EQ(byte_on(*pair.receiver.device, there + (block.size - 1)), 7);
  pair.receiver.device->fill(kMain, {there, 1}, 9);
  base.reset();
  EXPECT_EQ(byte_on(*pair.sender.device, block.start), 9);
  pair.sender.free(after);
  pair.sender.free(before);
  EXPECT_EQ(pair.left_after_release(block), 0);
}

TEST(a_pause_works_once_the_receiver_has_let_go) {
  Pair pair;
  const Range block = pair.sender.use(6 * kMiB);
  const auto pause = [&] { return pair.sender.pool.pause(nullptr, Contents::keep); };
  for (std::uint8_t round = 1; round <= 2; ++round) {
    const Pair::Sent sent = pair.send_stamped(block, round);
    EXPECT_THROWS(PauseError, pause(), "another process");
    std::shared_ptr<void> base = pair.open(sent);
    EXPECT_THROWS(PauseError, pause(), "another process");
    EXPECT_EQ(pair.first_byte(sent), round);
    base.reset();
    EXPECT(pause().released == 6 * kMiB && pair.receiver.device->resources() == 0);
    EXPECT_THROWS(Error, pair.open(sent), "has freed");
    pair.sender.pool.resume(nullptr);
    EXPECT_EQ(byte_on(*pair.sender.device, block.start), round);
  }
}

TEST(pages_that_are_shared_again_open_with_no_import) {
  Pair pair;
  for (std::uint8_t turn = 1; turn <= 3; ++turn) {
    std::vector<Range> blocks(20);
    std::vector<std::shared_ptr<void>> opened;
    const auto hand_over = [&] {
      for (Range& block : blocks) {
        const Pair::Sent sent = pair.send_stamped(block = pair.sender.allocate(3 * kMiB), turn);
        const auto base = from_pointer<Address>(opened.emplace_back(pair.open(sent)).get());
        EXPECT_EQ(byte_on(*pair.receiver.device, base + sent.offset), turn);
      }
    };
    const int imports = pair.calls_of("import_page", hand_over);
    // Where the sender's addresses pass a multiple of 1 GiB, two windows may need the same page.
    const bool has_two_windows =
        raw(blocks.front().start) / kGiB != raw(blocks.back().end()) / kGiB;
    EXPECT(turn == 1 ? imports == 30 || (has_two_windows && imports == 31) : imports == 0);
    EXPECT_EQ(pair.calls_of("synchronize", [&] { opened.clear(); }), 1);
    for (const Range& block : blocks) pair.sender.free(block);
  }
  pair.sender.pool.trim({});
  EXPECT_EQ(pair.receiver.device->resources(), 0);
}

TEST(a_receiver_follows_pages_that_the_sender_has_moved_or_replaced) {
  Pair pair;
  pair.sender.set_limit(64 * kMiB);
  std::mt19937_64 random(1);
  std::vector<Range> live;
  const std::shared_ptr<void> always_open = pair.open(pair.send(pair.sender.allocate(kMiB)));
  for (int turn = 0; turn < 300; ++turn) {
    const auto value = static_cast<std::uint8_t>(1 + (turn % 250));
    live.push_back(pair.sender.allocate((1 + (random() % 9)) * kMiB));
    EXPECT_EQ(pair.first_byte(pair.send_stamped(live.back(), value)), value);
    if (live.size() < 5) continue;
    std::swap(live[random() % live.size()], live.back());
    pair.sender.free(live.back());
    live.pop_back();
    if (turn % 50 == 0) pair.sender.pool.trim({});
  }
  EXPECT(pair.sender.activity().pages_moved > 0);
  for (const Range& block : live) pair.sender.free(block);
  pair.sender.pool.trim({});
  EXPECT_EQ(pair.receiver.device->resources(), 3);
}

TEST(a_recall_waits_for_the_receivers_queued_work) {
  Pair pair;
  const std::shared_ptr<void> kept = pair.open(pair.send(pair.sender.use(kMiB)));
  const Range block = pair.sender.allocate(4 * kMiB);
  std::shared_ptr<void> base = pair.open(pair.send(block));
  pair.receiver.device->fill(kSide, {from_pointer<Address>(base.get()), 1}, 5);
  base.reset();
  // The simulated device ends the test if queued work finds its pages gone.
  EXPECT_EQ(pair.left_after_release(block), 3);
  pair.receiver.device->synchronize();
}

TEST(a_stuck_receiver_holds_its_sender_up_once_and_recovers) {
  Pair pair;
  const Range block = pair.sender.allocate(4 * kMiB);
  pair.open(pair.send(block));
  std::promise<void> go_on;
  pair.receiver.device->set_onlooker(
      [go = go_on.get_future().share()](std::string_view) { go.wait(); });
  pair.sender.free(block);
  pair.sender.pool.trim({});
  go_on.set_value();
  const Range again = pair.sender.allocate(4 * kMiB);
  EXPECT_EQ(pair.first_byte(pair.send_stamped(again, 3)), 3);
  pair.left_after_release(again);
  EXPECT(comes_true([&] { return pair.receiver.device->resources() == 0; }));
}

TEST(the_pages_of_a_sender_that_exits_go_with_their_last_tensor) {
  Pair pair;
  pair.open(pair.send(pair.sender.use(8 * kMiB)));
  std::shared_ptr<void> base = pair.open(pair.send(pair.sender.use(2 * kMiB)));
  pair.offers.reset();
  EXPECT(comes_true([&] { return pair.receiver.device->resources() == 3; }));
  base.reset();
  EXPECT_EQ(pair.receiver.device->resources(), 0);
}

TEST(a_handle_dies_with_its_pages_and_its_sender) {
  Pair pair;
  const Range block = pair.sender.use(kMiB);
  const Pair::Sent first = pair.send(block);
  pair.sender.free(block);
  const Range again = pair.sender.use(kMiB);
  EXPECT(again.start == block.start && pair.send(again).handle != first.handle);
  pair.left_after_release(again);
  EXPECT_THROWS(Error, pair.open(first), "has freed the tensor");
  const Pair::Sent last = pair.send(pair.sender.use(kMiB));
  const auto folder =
      std::filesystem::path(ShareHandle::decode(last.handle).location).parent_path();
  EXPECT(std::filesystem::status(folder).permissions() == std::filesystem::perms::owner_all);
  pair.offers.reset();
  EXPECT(comes_true([&] { return !std::filesystem::exists(folder); }));
  EXPECT_THROWS(Error, pair.open(last), "has exited");
  EXPECT(comes_true([&] { return pair.receiver.device->resources() == 0; }));
}

/// Kills the process that runs in `folder`, and waits until it has closed its files.
void kill_process_in(const std::filesystem::path& folder) {
  for (const auto& process : std::filesystem::directory_iterator("/proc")) {
    std::error_code ignored;
    if (std::filesystem::read_symlink(process.path() / "cwd", ignored) != folder) continue;
    kill(std::stoi(process.path().filename()), SIGKILL);
    EXPECT(comes_true([&] {
      std::string status;
      std::getline(std::ifstream(process.path() / "stat"), status);
      return status.empty() || status.find(") Z") != std::string::npos;
    }));
    return;
  }
  fail("no process runs in " + folder.string());
}

TEST(a_keeper_that_is_killed_is_replaced) {
  Pair pair;
  const Range block = pair.sender.use(4 * kMiB);
  const Pair::Sent first = pair.send_stamped(block, 1);
  EXPECT_EQ(pair.first_byte(first), 1);
  const std::filesystem::path socket = ShareHandle::decode(first.handle).location;
  kill_process_in(std::filesystem::canonical(socket.parent_path()));
  EXPECT_EQ(pair.first_byte(pair.send_stamped(block, 2)), 2);
}

TEST(opening_a_share_needs_nothing_from_the_sender) {
  Pair pair;
  const Pair::Sent sent = pair.send_stamped(pair.sender.allocate(300 * kMiB), 3);
  pair.sender.device->set_saboteur([](std::string_view) { throw DriverError("it is stopped"); });
  EXPECT_EQ(pair.first_byte(sent), 3);
  pair.sender.device->set_saboteur({});
}

TEST(each_wait_for_the_keeper_goes_through_the_host_and_known_pages_need_none) {
  Pair pair;
  const auto waits_in = [&](const std::function<void()>& step) {
    pair.waits = 0;
    step();
    return pair.waits.load();
  };
  const Range block = pair.sender.use(4 * kMiB);
  Pair::Sent sent;
  EXPECT_EQ(waits_in([&] { sent = pair.send(block); }), 2);
  EXPECT_EQ(waits_in([&] { pair.open(sent); }), 1);
  EXPECT_EQ(waits_in([&] { pair.open(pair.send(block)); }), 0);
  EXPECT_EQ(waits_in([&] { pair.left_after_release(block); }), 1);
  EXPECT_EQ(waits_in([&] { pair.left_after_release(pair.sender.use(kMiB)); }), 0);
}

TEST(a_page_is_imported_once_however_often_it_moves) {
  Pair pair;
  pair.sender.pool.configure([](Settings& settings) { settings.slack = 0; });
  std::mt19937_64 random(1);
  std::vector<Range> live;
  const int imports = pair.calls_of("import_page", [&] {
    for (std::uint8_t turn = 1; turn <= 100; ++turn) {
      live.push_back(pair.sender.allocate(2 * (10 + (random() % 11)) * kMiB));
      EXPECT_EQ(pair.first_byte(pair.send_stamped(live.back(), turn)), turn);
      if (live.size() < 3) continue;
      pair.sender.free(live.front());
      live.erase(live.begin());
    }
  });
  EXPECT_LE(1, pair.sender.activity().pages_moved);
  EXPECT_LE(imports, pair.sender.activity().pages_created);
}

TEST(a_forked_child_inherits_no_descriptor_of_a_page) {
  const auto open_files = [] {
    int count = 0;
    for (int number = 0; number < 256; ++number) count += lseek(number, 0, SEEK_CUR) >= 0 ? 1 : 0;
    return count;
  };
  Pair pair;
  const std::shared_ptr<void> kept = pair.open(pair.send(pair.sender.use(kMiB)));
  const int before = open_files();
  std::vector<std::future<int>> children;
  const auto fork_meanwhile = [&](std::string_view call) {
    if (call != "export_page" && call != "import_page") return;
    children.push_back(std::async(std::launch::async, [&] {
      const pid_t child = fork();
      if (child == 0) _exit(open_files() - before);
      int status = -1;
      waitpid(child, &status, 0);
      return status;
    }));
    children.back().wait_for(std::chrono::milliseconds(50));
  };
  pair.sender.device->set_onlooker(fork_meanwhile);
  pair.receiver.device->set_onlooker(fork_meanwhile);
  pair.open(pair.send(pair.sender.use(6 * kMiB)));
  pair.sender.device->set_onlooker({});
  pair.receiver.device->set_onlooker({});
  EXPECT_EQ(children.size(), 6);
  for (std::future<int>& child : children) EXPECT_EQ(child.get(), 0);
}

TEST(a_tensor_can_be_shared_while_another_thread_demotes_others) {
  Pair pair;
  pair.sender.pool.configure([](Settings& settings) { settings.offload = Quantity{kGiB}; });
  const Range warm = pair.sender.stamp(4 * kMiB, 1);
  const std::array cold{pair.sender.stamp(4 * kMiB, 2).start};
  std::future<Pair::Sent> sent;
  pair.sender.device->set_onlooker([&](std::string_view call) {
    if (call != "create_host_page" || sent.valid()) return;
    sent = std::async(std::launch::async, [&] { return pair.send(warm); });
    sent.wait_for(std::chrono::milliseconds(100));
  });
  EXPECT_EQ(pair.sender.pool.demotion().demote(cold, kUnlimited, {}), 4 * kMiB);
  EXPECT_EQ(pair.first_byte(sent.get()), 1);
  pair.sender.device->set_onlooker({});
}

TEST(a_tensor_on_the_host_can_be_shared_and_then_stays_there) {
  Pair pair;
  pair.sender.pool.configure([](Settings& settings) { settings.offload = Quantity{kGiB}; });
  const Range block = pair.sender.stamp(4 * kMiB, 1);
  EXPECT_EQ(pair.sender.pool.demotion().demote(std::array{block.start}, kUnlimited, {}), 4 * kMiB);
  const Pair::Sent sent = pair.send(block);
  EXPECT(pair.first_byte(sent) == 1 && pair.sender.pool.unspill() == 0);
  pair.sender.device->fill(kMain, {block.start, 1}, 2);
  pair.sender.device->synchronize();
  EXPECT_EQ(pair.first_byte(sent), 2);
}

TEST(a_keeper_that_does_not_start_gives_an_error) {
  Pair pair;
  const Range block = pair.sender.use(kMiB);
  const std::vector<std::string> command = std::exchange(pair.runtime.keeper_command, {"false"});
  EXPECT_THROWS(Error, pair.send(block), "false did not start");
  pair.runtime.keeper_command = command;
  EXPECT_EQ(pair.first_byte(pair.send_stamped(block, 3)), 3);
}

TEST(handles_of_other_allocators_are_refused) {
  Pair pair;
  const std::string ours = pair.send(pair.sender.use(kMiB)).handle;
  EXPECT_THROWS(Error, pair.open({std::string(66, '\2')}), "does not run torch_pool");
  EXPECT_THROWS(Error, pair.open({ours.substr(0, 20)}), "damaged");
  EXPECT_THROWS(Error, pair.open({ours.substr(0, 100)}), "damaged");
  EXPECT(!pair.sender.pool.exports().share(Address{4096}));
}

TEST(a_failed_import_leaves_nothing_mapped) {
  Pair pair;
  for (int doomed = 0; doomed < 12; ++doomed) {
    const Range block = pair.sender.use(6 * kMiB);
    const Pair::Sent sent = pair.send(block);
    int calls = 0;
    pair.receiver.device->set_saboteur([&](std::string_view) {
      if (calls++ == doomed) throw DriverError("injected");
    });
    std::ignore = message_of<Error>([&] { return pair.open(sent); });
    pair.receiver.device->set_saboteur({});
    EXPECT(calls > doomed && pair.open(sent) != nullptr);
    EXPECT_EQ(pair.left_after_release(block), 0);
  }
}

TEST(dropping_a_received_tensor_does_not_destroy_a_capture) {
  Pair pair;
  const Range block = pair.sender.use(kMiB);
  std::shared_ptr<void> base = pair.open(pair.send(block));
  Capture capture(pair.receiver, {1, 0});
  base.reset();
  EXPECT(pair.left_after_release(block) > 0);
  EXPECT(capture.end());
  EXPECT(comes_true([&] { return pair.receiver.device->resources() == 0; }));
}

TEST(a_miss_first_collects_what_receivers_let_go_of) {
  Range shared;
  Pool* self = nullptr;
  Pool pool(std::make_shared<SimDriver>(device_of(kGiB)), {},
            {.collect_shared = [&] { self->free(shared.start); }});
  self = &pool;
  shared = pool.allocate({600 * kMiB}).block;
  EXPECT(pool.exports().share(shared.start));
  EXPECT(pool.allocate({600 * kMiB}).block.start == shared.start);
}

}  // namespace
}  // namespace torch_pool::testing
