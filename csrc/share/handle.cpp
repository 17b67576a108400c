#include "share/handle.h"

#include <string_view>

#include "base/errors.h"

namespace torch_pool {
namespace {

// PyTorch's allocator reads the first byte as a version, and refuses one this high. It takes any
// handle of exactly 64 bytes for CUDA's own, so ours are always longer.
constexpr std::string_view kFamily = "\x7ftorch_pool";
constexpr std::string_view kPrefix =
    "\x7ftorch_pool shared memory, protocol 3; the receiver needs torch_pool too\n";
static_assert(kPrefix.size() > 64 && kPrefix.starts_with(kFamily));

constexpr const char* kDamaged =
    "this CUDA tensor's handle is damaged, or from another release of torch_pool";

template <typename Value>
void append(std::string& bytes, const Value& value) {
  static_assert(std::has_unique_object_representations_v<Value>);
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <typename Value>
Value take_front(std::string_view& bytes) {
  Value value{};
  if (bytes.copy(reinterpret_cast<char*>(&value), sizeof value) < sizeof value) {
    throw Error(kDamaged);
  }
  bytes.remove_prefix(sizeof value);
  return value;
}

}  // namespace

std::string ShareHandle::encode() const {
  std::string bytes(kPrefix);
  append(bytes, block);
  append(bytes, serial);
  append(bytes, pages.size());
  for (const SharedPage& page : pages) append(bytes, page);
  return bytes + location;
}

bool ShareHandle::is_from_torch_pool(const std::string& bytes) {
  return bytes.starts_with(kFamily);
}

ShareHandle ShareHandle::decode(const std::string& bytes) {
  if (!is_from_torch_pool(bytes)) {
    throw Error(
        "this CUDA tensor was sent by a process that does not run torch_pool. Both processes need"
        " the same allocator: set TORCH_POOL=1 for the whole job.");
  }
  if (!bytes.starts_with(kPrefix)) throw Error(kDamaged);
  std::string_view rest = std::string_view(bytes).substr(kPrefix.size());
  ShareHandle handle;
  handle.block = take_front<Address>(rest);
  handle.serial = take_front<std::uint64_t>(rest);
  for (auto left = take_front<std::size_t>(rest); left > 0; --left) {
    const auto page = take_front<SharedPage>(rest);
    const bool is_next = handle.pages.empty() || page.home.start == handle.pages.back().home.end();
    if (page.home.size == 0 || !is_next) throw Error(kDamaged);
    handle.pages.push_back(page);
  }
  handle.location = rest;
  return handle;
}

}  // namespace torch_pool
