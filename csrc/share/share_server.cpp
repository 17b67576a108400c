#include "share/share_server.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#include <cstdlib>

#include "base/process.h"

namespace torch_pool {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFolderPrefix = "torch_pool-socket-";
constexpr const char* kSocketName = "socket";
constexpr Channel::Patience kReceiverPatience = std::chrono::seconds(2);

void remove_folder(const fs::path& folder) {
  unlink((folder / kSocketName).c_str());
  rmdir(folder.c_str());
}

/// A process that is killed, or leaves by `_exit`, leaves its folder behind.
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
      if (!Channel::connect(at->path() / kSocketName, kReceiverPatience)) remove_folder(at->path());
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

}  // namespace

ShareServer::ShareServer(FindPool find_pool)
    : find_pool_(std::move(find_pool)), folder_(make_folder()) {
  try {
    listener_ = Channel::listen(path());
    stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
    if (!stop_.is_open()) throw Error(with_reason("eventfd", errno));
    thread_ = std::thread([this] { serve(); });
  } catch (...) {
    remove_folder(folder_);
    throw;
  }
}

ShareServer::~ShareServer() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
  receivers_->try_clear();
  remove_socket();
}

std::string ShareServer::path() const { return folder_ / kSocketName; }

void ShareServer::remove_socket() const {
  if (listener_.is_open()) remove_folder(folder_);
}

void ShareServer::disown() {
  listener_ = {};
  receivers_->try_clear();
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) askers_.clear();
}

void ShareServer::serve() {
  block_signals_on_this_thread();
  for (;;) {
    std::vector<pollfd> watched{{listener_.get(), POLLIN, 0}, {stop_.get(), POLLIN, 0}};
    for (const Channel& asker : askers_) watched.push_back({asker.descriptor(), POLLIN, 0});
    if (poll(watched.data(), watched.size(), -1) <= 0) continue;
    if (watched[1].revents != 0) return;
    const std::scoped_lock lock(mutex_);
    auto asked = watched.begin() + 2;
    std::erase_if(askers_, [&](Channel& asker) { return (asked++)->revents != 0 && !hear(asker); });
    try {
      if (watched[0].revents != 0) askers_.push_back(Channel::accept(listener_, kReceiverPatience));
    } catch (const Error&) {
      // The receiver reports its own side. The pause keeps a lack of descriptors from spinning.
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

bool ShareServer::hear(Channel& channel) {
  try {
    const auto request = channel.receive<PageRequest>();
    if (request.kind == PageRequest::Kind::subscribe) {
      receivers_->add(std::move(channel));
      return false;
    }
    answer(channel, request);
    return true;
  } catch (const Error&) {
    return false;
  }
}

void ShareServer::answer(const Channel& channel, const PageRequest& request) const {
  PageReply reply;
  ExportedPages exported;
  try {
    Pool* pool = find_pool_(static_cast<int>(request.device));
    if (pool == nullptr) throw Error("the sending process has no memory on that device");
    pool->exports().set_holders(receivers_);
    exported = pool->exports().pages(request.block, request.serial, request.offset, kPagesPerReply,
                                     [&](std::size_t at) { return request.with_descriptor[at]; });
  } catch (const std::exception& error) {
    std::string_view(error.what()).copy(reply.error.data(), reply.error.size() - 1);
  }
  reply.count = exported.pages.size();
  std::ranges::copy(exported.pages, reply.pages.begin());
  std::vector<int> descriptors(exported.descriptors.size());
  std::ranges::transform(exported.descriptors, descriptors.begin(), &Descriptor::get);
  channel.send(reply, descriptors);
}

ShareHandle handle_for(const Pool& pool, const Share& share,
                       const std::function<std::string()>& socket) {
  const bool is_segment = !share.segment_token.empty();
  return {pool.driver().traits().ordinal,
          share.block.start,
          share.serial,
          share.memory.size,
          is_segment,
          is_segment ? share.segment_token : socket()};
}

}  // namespace torch_pool
