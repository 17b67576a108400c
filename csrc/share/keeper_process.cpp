#include "share/keeper_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <cstdlib>
#include <filesystem>

#include "base/on_exit.h"

namespace torch_pool {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFolderPrefix = "torch_pool-socket-";
constexpr const char* kSocketName = "socket";

void remove_folder(const fs::path& folder) {
  unlink((folder / kSocketName).c_str());
  rmdir(folder.c_str());
}

/// A keeper that is killed leaves its folder behind.
void remove_abandoned_folders(const fs::path& parent) {
  constexpr std::time_t kSecondsToStartListening = 60;
  std::error_code ignored;
  for (fs::directory_iterator at(parent, ignored), end; at != end; at.increment(ignored)) {
    struct stat status{};
    if (!at->path().filename().string().starts_with(kFolderPrefix) ||
        lstat(at->path().c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
        status.st_uid != geteuid() ||
        std::time(nullptr) < status.st_mtime + kSecondsToStartListening) {
      continue;
    }
    try {
      if (!Channel::connect(at->path() / kSocketName)) remove_folder(at->path());
    } catch (const Error&) {
      continue;  // Its owner is there, though it does not answer.
    }
  }
}

/// PyTorch's own sharing needs `/dev/shm` too, so every receiver can see it.
fs::path make_folder() {
  std::error_code ignored;
  for (const fs::path& parent : {fs::path("/dev/shm"), fs::temp_directory_path(ignored)}) {
    std::string name = (parent / kFolderPrefix).string() + "XXXXXX";
    if (mkdtemp(name.data()) == nullptr) continue;
    remove_abandoned_folders(parent);
    return name;
  }
  throw Error(with_reason("cannot share tensors: neither /dev/shm nor TMPDIR is writable", errno));
}

/// Only what Python needs to start, so that nothing that the job preloads goes along.
std::vector<std::string> keeper_environment() {
  std::vector<std::string> entries;
  for (const char* name : {"PATH", "LD_LIBRARY_PATH", "PYTHONHOME"}) {
    if (const char* value = std::getenv(name)) entries.push_back(std::string(name) + "=" + value);
  }
  return entries;
}

std::vector<char*> as_c_strings(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  std::ranges::transform(texts, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

/// The process that this starts leaves the work to a child of its own, and exits.
void run_detached(std::vector<std::string>& command, const Descriptor& input) {
  TP_CHECK(!command.empty(), "there is no command for the keeper");
  const std::string failed = "cannot share tensors, because " + command.front() + " did not start";
  posix_spawn_file_actions_t actions{};
  posix_spawn_file_actions_init(&actions);
  const OnExit destroy([&] { posix_spawn_file_actions_destroy(&actions); });
  posix_spawn_file_actions_adddup2(&actions, input.get(), STDIN_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  std::vector<std::string> environment = keeper_environment();
  pid_t child = 0;
  const int code = posix_spawnp(&child, command.front().c_str(), &actions, nullptr,
                                as_c_strings(command).data(), as_c_strings(environment).data());
  if (code != 0) throw Error(with_reason(failed, code));
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (status != 0) throw Error(failed);
}

}  // namespace

KeeperProcess start_keeper(std::vector<std::string> command) {
  const fs::path folder = make_folder();
  try {
    const std::string socket = folder / kSocketName;
    const Descriptor listener = Channel::listen(socket);
    // The keeper takes its first connection for the sender's.
    std::optional<Channel> channel = Channel::connect(socket);
    if (!channel) throw Error("cannot share tensors: " + socket + " was removed");
    run_detached(command, listener);
    return {socket, std::move(*channel)};
  } catch (const Error&) {
    remove_folder(folder);
    throw;
  }
}

}  // namespace torch_pool
