#include "cooperation/status_folder.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <fstream>

#include "base/descriptor.h"
#include "base/errors.h"
#include "own_folder.h"

namespace torch_pool::testing {
namespace {

namespace fs = std::filesystem;

JobStatus status_holding(Bytes size, Instant written = Instant::clock::now()) {
  JobStatus status = status_of_this_process();
  status.held = size;
  status.written = written;
  return status;
}

fs::path file_in(const OwnFolder& folder, const StatusFolder& job, const std::string& extension) {
  const std::string id = std::to_string(static_cast<std::uint64_t>(job.id()));
  return folder.path / ((extension == ".card" ? "gpu." : "") + id + extension);
}

void in_a_child(const std::function<void()>& step) {
  const pid_t child = fork();
  if (child == 0) {
    step();
    _exit(0);
  }
  int status = -1;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(a_status_folder_shows_the_other_jobs_on_the_same_gpu) {
  const OwnFolder folder;
  {
    const StatusFolder first("gpu", Instant::clock::now);
    const StatusFolder second("gpu", Instant::clock::now);
    const StatusFolder elsewhere("another", Instant::clock::now);
    first.post(status_holding(1));
    second.post(status_holding(2));
    elsewhere.post(status_holding(3));
    const Neighbours seen = first.read();
    EXPECT_EQ(seen.present.size(), 1);
    EXPECT_EQ(seen.present[0].held, 2);
    EXPECT(seen.present[0].id == second.id());
    EXPECT(fs::status(file_in(folder, first, ".card")).permissions() ==
           (fs::perms::owner_read | fs::perms::owner_write));
  }
  EXPECT_EQ(folder.count(), 0);
}

TEST(a_dead_job_is_waited_for_briefly_and_then_swept_away) {
  const OwnFolder folder;
  const StatusFolder own("gpu", Instant::clock::now);
  for (const auto age : {std::chrono::seconds(-4), std::chrono::seconds(60)}) {
    in_a_child([&] {
      const StatusFolder doomed("gpu", Instant::clock::now);
      doomed.post(status_holding(7, Instant::clock::now() - age));
      _exit(0);
    });
  }
  const Neighbours seen = own.read();
  EXPECT_EQ(seen.present.size(), 0);
  EXPECT_EQ(seen.gone.size(), 1);
  EXPECT_EQ(folder.count(), 4);
  own.leave();
  EXPECT_EQ(folder.count(), 0);
}

TEST(a_forked_child_neither_keeps_nor_removes_its_parents_status) {
  const OwnFolder folder;
  const StatusFolder own("gpu", Instant::clock::now);
  std::array<int, 2> ends{};
  EXPECT_EQ(pipe(ends.data()), 0);
  const Descriptor reading(ends[0]);
  Descriptor writing(ends[1]);
  in_a_child([&] {
    const StatusFolder parent("gpu", Instant::clock::now);
    parent.post(status_holding(7));
    if (fork() == 0) {
      parent.leave();
      writing = {};
      char end = 0;
      std::ignore = read(reading.get(), &end, 1);  // It outlives its parent, until the test ends.
    }
    _exit(0);
  });
  EXPECT(comes_true([&] { return own.read().present.empty(); }));
  in_a_child([&] { own.leave(); });
  EXPECT(own.is_intact());
}

TEST(damaged_statuses_and_those_of_other_versions_are_left_out) {
  const OwnFolder folder;
  const StatusFolder own("gpu", Instant::clock::now);
  const StatusFolder other("gpu", Instant::clock::now);
  const fs::path path = file_in(folder, other, ".card");
  const auto is_seen_after = [&](const std::function<void(JobStatus&)>& change) {
    JobStatus status = status_holding(1);
    change(status);
    other.post(status);
    return !own.read().present.empty();
  };
  EXPECT(!is_seen_after([](JobStatus& status) { ++status.version; }));
  EXPECT(!is_seen_after([](JobStatus& status) { status.claim = kUnlimited; }));
  EXPECT(!is_seen_after([](JobStatus& status) { status.active = Instant::min(); }));
  EXPECT(is_seen_after([](JobStatus& /*same*/) {}));
  std::fstream(path, std::ios::in | std::ios::out).seekp(300) << "torn";
  EXPECT(own.read().present.empty());
  fs::resize_file(path, kMiB);
  EXPECT(!is_seen_after([](JobStatus& /*same*/) {}));
}

TEST(a_wakeup_socket_drops_what_it_does_not_understand) {
  const OwnFolder folder;
  const StatusFolder own("gpu", Instant::clock::now);
  const std::string path = file_in(folder, own, ".bell");
  const auto message_after = [&](std::vector<std::uint64_t> words) {
    sockaddr_un address{AF_UNIX, {}};
    std::ranges::copy(path, address.sun_path);
    const Descriptor sender(socket(AF_UNIX, SOCK_DGRAM, 0));
    EXPECT(sendto(sender.get(), words.data(), 8 * words.size(), 0,
                  reinterpret_cast<const sockaddr*>(&address), sizeof address) >= 0);
    return own.socket().listen({});
  };
  std::vector<std::uint64_t> oversized{JobStatus::kVersion, 1};
  oversized.resize(8192);
  EXPECT(!message_after({}));
  EXPECT(!message_after({JobStatus::kVersion}));
  EXPECT(!message_after(oversized));
  EXPECT(!message_after({JobStatus::kVersion + 1, 1}));
  EXPECT(!message_after({JobStatus::kVersion, 257}));
  EXPECT(message_after({JobStatus::kVersion, 1}) == WakeupSocket::Message::trim);
}

TEST(a_folder_that_others_could_enter_is_refused) {
  const OwnFolder folder;
  fs::permissions(folder.path, fs::perms::others_exec, fs::perm_options::add);
  EXPECT_THROWS(Error, StatusFolder("gpu", Instant::clock::now).id(), "only this user");
  fs::permissions(folder.path, fs::perms::owner_all);
  fs::create_directory_symlink(folder.path, folder.path / "link");
  setenv("TORCH_POOL_TEST_FOLDER", (folder.path / "link").c_str(), 1);
  EXPECT_THROWS(Error, StatusFolder("gpu", Instant::clock::now).id(), "only this user");
}

TEST(a_command_in_a_message_is_plain_text) {
  JobStatus status;
  using namespace std::string_view_literals;
  std::ranges::copy("python\0a\x1b[2J\n\xff.py"sv, status.command.begin());
  EXPECT_EQ(status.short_command(), std::string("python a?[2J??.py"));
  status.command.fill('x');
  EXPECT_EQ(status.short_command().size(), 60);
}

}  // namespace
}  // namespace torch_pool::testing
