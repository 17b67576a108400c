#include "torch/libraries.h"

#include <dlfcn.h>

#include <cstdlib>
#include <sstream>
#include <string_view>

namespace torch_pool {
namespace {

bool cuda_malloc_is_hooked() {
  Dl_info found{};
  void* symbol = dlsym(RTLD_DEFAULT, "cudaMalloc");
  return symbol != nullptr && dladdr(symbol, &found) != 0 &&
         std::string_view(found.dli_fname).find("libcudart") == std::string_view::npos;
}

}  // namespace

void Libraries::start() {
  if (cuda_malloc_is_hooked()) usual_ = PlainFor::private_pools;
  saver_is_tracking_ =
      reinterpret_cast<bool (*)()>(dlsym(RTLD_DEFAULT, "tms_get_interesting_region"));
  tell(true);
}

void Libraries::tell(bool memory_is_mapped) {
  const std::string name = "expandable_segments";
  const std::string given = options_as_given();
  // Parsing resets some of the options that the text leaves out.
  std::string text;
  std::istringstream items(given);
  for (std::string item; std::getline(items, item, ',');) {
    if (item.find(name) == std::string::npos) text += item + ",";
  }
  text += name + (memory_is_mapped ? ":True" : ":False");
  c10::CachingAllocator::AcceleratorAllocatorConfig::instance().parseArgs(text);
  memory_is_mapped_ = memory_is_mapped;
  const std::scoped_lock lock(mutex_);
  given_ = given;
  told_ = text;
}

void Libraries::before_capture() const {
  constexpr const char* kName = "NCCL_GRAPH_REGISTER";
  const char* value = std::getenv(kName);
  const bool is_off = value != nullptr && std::string_view(value) == "0";
  if (memory_is_mapped_ && !is_off) setenv(kName, "0", 1);
}

std::string Libraries::options_as_given() {
  const std::string text = c10::CachingAllocator::getAllocatorSettings();
  const std::scoped_lock lock(mutex_);
  return text == told_ ? given_ : text;
}

}  // namespace torch_pool
