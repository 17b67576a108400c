#include "torch/process_wide.h"

#include <dlfcn.h>
#include <execinfo.h>

#include <array>
#include <span>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include <c10/macros/Export.h>

// Their own header needs those of cuBLAS, which the build does without.
namespace at::cuda {
C10_IMPORT std::size_t getChosenWorkspaceSize();
C10_IMPORT std::size_t getCUDABlasLtWorkspaceSize();
}  // namespace at::cuda

namespace torch_pool {
namespace {

/// Parts of the names, as the linker spells them, of the functions that make such allocations.
constexpr std::array<std::string_view, 8> kKeepers{
    "CUDABlasHandle",
    "CUDABlasLtWorkspace",
    "WorkspaceForHandle",
    "CUDAGraph13capture_begin",
    "register_generator_state",
    "_ZN2at18CUDAGeneratorState",
    "_ZN2at17CUDAGeneratorImpl",
    "_cudnn_init_dropout_state",
};

bool is_in_a_keeper(void* instruction) {
  // Finding a name takes up to a millisecond.
  thread_local std::unordered_map<void*, bool> known;
  const auto [answer, is_new] = known.try_emplace(instruction, false);
  Dl_info found{};
  if (is_new && dladdr(instruction, &found) != 0 && found.dli_sname != nullptr) {
    const std::string_view name = found.dli_sname;
    answer->second = std::ranges::any_of(kKeepers, [&](std::string_view keeper) {
      return name.find(keeper) != std::string_view::npos;
    });
  }
  return answer->second;
}

/// A look at the stack takes microseconds, so it is spent on the sizes that are known to be kept,
/// and on the first request of any other size.
bool is_worth_a_look(Bytes size) {
  constexpr Bytes kLargestGeneratorState = 16;
  constexpr std::size_t kMostSizes = 4096;
  thread_local std::unordered_set<Bytes> seen;
  if (seen.size() > kMostSizes) seen.clear();
  return size <= kLargestGeneratorState || seen.insert(size).second ||
         size == at::cuda::getChosenWorkspaceSize() ||
         size == at::cuda::getCUDABlasLtWorkspaceSize();
}

}  // namespace

bool is_process_wide(Bytes size) {
  if (!is_worth_a_look(size)) return false;
  std::array<void*, 32> frames{};
  const auto count = static_cast<std::size_t>(backtrace(frames.data(), frames.size()));
  return std::ranges::any_of(std::span(frames).first(count), is_in_a_keeper);
}

}  // namespace torch_pool
