#include "base/host_memory.h"

#include <sys/mman.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <optional>
#include <sstream>
#include <vector>

namespace torch_pool {
namespace {

/// The number after `key` in a file of such lines or, with no key, the file's only number.
std::optional<Bytes> number_in(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    Bytes value = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> value) return value;
  }
  return std::nullopt;
}

struct GroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* stat_prefix;
};
constexpr GroupFiles kVersionTwo{"/sys/fs/cgroup", "/memory.max", "/memory.current", ""};
constexpr GroupFiles kVersionOne{"/sys/fs/cgroup/memory", "/memory.limit_in_bytes",
                                 "/memory.usage_in_bytes", "total_"};

/// A limit on any group above this one binds too. A container may see only the top of the path.
void apply_groups(HostMemory& memory, const std::string& root, std::string path,
                  const GroupFiles& files, Bytes uncharged) {
  for (;; path.erase(path.rfind('/'))) {
    const std::string folder = (root + files.mount).append(path);
    if (const std::optional<Bytes> limit = number_in(folder + files.limit)) {
      Bytes used = number_in(folder + files.usage).value_or(0);
      for (const char* cache : {"active_file ", "inactive_file "}) {
        const std::string key = std::string(files.stat_prefix) + cache;
        used = surplus(used, number_in(folder + "/memory.stat", key).value_or(0));
      }
      memory = {std::min(memory.free, surplus(*limit, used + uncharged)),
                std::min(memory.total, *limit)};
    }
    if (!path.starts_with('/')) return;
  }
}

void touch_part(Range part) {
  constexpr int kPopulateForWriting = 23;  // MADV_POPULATE_WRITE, which Linux has since 5.14.
  if (madvise(to_pointer(part.start), part.size, kPopulateForWriting) == 0) return;
  for (Bytes at = 0; at < part.size; at += 4 * kKiB) {
    *to_pointer<volatile char*>(part.start + at) = 0;
  }
}

}  // namespace

HostMemory read_host_memory(const std::string& root, Bytes uncharged) {
  const auto machine = [&](const char* key) {
    const std::optional<Bytes> kibibytes = number_in(root + "/proc/meminfo", key);
    return kibibytes ? *kibibytes * kKiB : kUnlimited;
  };
  HostMemory memory{machine("MemAvailable:"), machine("MemTotal:")};
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::string path = line.substr(line.find(':', line.find(':') + 1) + 1);
    if (line.starts_with("0::")) {
      apply_groups(memory, root, path, kVersionTwo, uncharged);
    } else if (line.substr(0, line.size() - path.size()).find("memory") != std::string::npos) {
      apply_groups(memory, root, path, kVersionOne, uncharged);
    }
  }
  return memory;
}

std::vector<int> memory_nodes() {
  std::vector<int> nodes;
  std::error_code missing;
  for (const auto& entry :
       std::filesystem::directory_iterator("/sys/devices/system/node", missing)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("node")) nodes.push_back(std::stoi(name.substr(4)));
  }
  return nodes;
}

void touch_pages(Range mapping) {
  constexpr Bytes kMostThreads = 4;
  const Bytes share = std::max(round_up(mapping.size / kMostThreads, 2 * kMiB), 2 * kMiB);
  std::vector<std::future<void>> parts;
  for (Bytes at = share; at < mapping.size; at += share) {
    // Where no thread can be started, the default policy runs the part in `get`.
    parts.push_back(
        std::async(touch_part, Range{mapping.start + at, std::min(share, mapping.size - at)}));
  }
  touch_part({mapping.start, std::min(share, mapping.size)});
  for (std::future<void>& part : parts) part.get();
}

}  // namespace torch_pool
