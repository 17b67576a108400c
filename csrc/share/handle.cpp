#include "share/handle.h"

#include <iterator>
#include <sstream>
#include <string_view>

#include "base/errors.h"

namespace torch_pool {
namespace {

// PyTorch's allocator reads the first byte as a version, and refuses one this high. It takes any
// handle of exactly 64 bytes for CUDA's own, so ours are always longer.
constexpr std::string_view kFamily = "\x7ftorch_pool";
constexpr std::string_view kPrefix =
    "\x7ftorch_pool shared memory, protocol 2; the receiver needs torch_pool too\n";
static_assert(kPrefix.size() > 64 && kPrefix.starts_with(kFamily));

}  // namespace

std::string ShareHandle::encode() const {
  return std::string(kPrefix) + std::to_string(device) + ' ' + std::to_string(raw(block)) + ' ' +
         std::to_string(serial) + ' ' + std::to_string(size) + (is_segment ? " 1 " : " 0 ") +
         location;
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
  ShareHandle handle;
  std::uintptr_t block = 0;
  std::istringstream fields(bytes.starts_with(kPrefix) ? bytes.substr(kPrefix.size()) : "");
  fields >> handle.device >> block >> handle.serial >> handle.size >> handle.is_segment;
  if (!fields || fields.get() != ' ') {
    throw Error("this CUDA tensor's handle is damaged, or from another release of torch_pool");
  }
  handle.block = Address{block};
  handle.location.assign(std::istreambuf_iterator<char>(fields), {});
  return handle;
}

}  // namespace torch_pool
