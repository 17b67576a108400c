#include "torch/callers.h"

#include <c10/core/Allocator.h>
#include <dlfcn.h>
#include <execinfo.h>

#include <array>
#include <map>
#include <shared_mutex>
#include <span>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "gate/release.h"

// Their own header needs those of cuBLAS, which the build does without.
namespace at::cuda {
/// PyTorch 2.12 does not export it.
[[gnu::weak]] C10_IMPORT std::size_t getChosenWorkspaceSize();
C10_IMPORT std::size_t getCUDABlasLtWorkspaceSize();

// NOLINTNEXTLINE(misc-use-internal-linkage): it is PyTorch's type.
struct WorkspaceMapWithMutex {
#if TP_TORCH_AT_LEAST(13)
  std::map<std::tuple<void*, void*>, std::pair<c10::DataPtr, std::size_t>> map;
#else
  std::map<std::tuple<void*, void*>, c10::DataPtr> map;
#endif
  std::shared_mutex mutex;
};
[[gnu::weak]] C10_IMPORT WorkspaceMapWithMutex& cublas_handle_stream_to_workspace();
[[gnu::weak]] C10_IMPORT WorkspaceMapWithMutex& cublaslt_handle_stream_to_workspace();
}  // namespace at::cuda

namespace torch_pool {
namespace {

/// The name of the exported function around an instruction, as the linker spells it, or nothing.
std::string_view function_at(void* instruction) {
  // Finding a name takes up to a millisecond.
  thread_local std::unordered_map<void*, std::string_view> known;
  const auto [name, is_new] = known.try_emplace(instruction);
  Dl_info found{};
  if (is_new && dladdr(instruction, &found) != 0 && found.dli_sname != nullptr) {
    name->second = found.dli_sname;
  }
  return name->second;
}

/// Whether one of the nearest callers has any of `parts` in its name.
bool is_called_by(std::initializer_list<std::string_view> parts) {
  std::array<void*, 48> frames{};
  const auto count = static_cast<std::size_t>(backtrace(frames.data(), frames.size()));
  return std::ranges::any_of(std::span(frames).first(count), [&](void* frame) {
    return std::ranges::any_of(parts, [name = function_at(frame)](std::string_view part) {
      return name.find(part) != std::string_view::npos;
    });
  });
}

/// A look at the stack takes microseconds, so it is spent on the sizes that are known to be kept,
/// and on the first request of any other size.
bool is_worth_a_look(Bytes size) {
  constexpr Bytes kLargestGeneratorState = 16;
  constexpr std::size_t kMostSizes = 4096;
  thread_local std::unordered_set<Bytes> seen;
  if (seen.size() > kMostSizes) seen.clear();
  return size <= kLargestGeneratorState || seen.insert(size).second ||
         at::cuda::getChosenWorkspaceSize == nullptr ||
         size == at::cuda::getChosenWorkspaceSize() ||
         size == at::cuda::getCUDABlasLtWorkspaceSize();
}

}  // namespace

bool is_process_wide(Bytes size) {
  return is_worth_a_look(size) &&
         is_called_by({"getCurrentCUDABlas", "getCUDABlasLtWorkspace", "CUDAGraph13capture_begin",
                       "register_generator_state", "_cudnn_init_dropout_state"});
}

std::vector<Address> cublas_workspaces() {
  std::vector<Address> found;
  for (const auto get : {at::cuda::cublas_handle_stream_to_workspace,
                         at::cuda::cublaslt_handle_stream_to_workspace}) {
    if (get == nullptr) continue;
    // PyTorch may allocate a workspace under that lock, and so be waiting for this very call.
    const std::shared_lock lock(get().mutex, std::try_to_lock);
    if (!lock) continue;
    for (const auto& [key, workspace] : get().map) {
#if TP_TORCH_AT_LEAST(13)
      found.push_back(from_pointer<Address>(workspace.first.get()));
#else
      found.push_back(from_pointer<Address>(workspace.get()));
#endif
    }
  }
  return found;
}

bool is_called_by_nccl2() { return is_called_by({"_ZN4c10d5nccl2"}); }

}  // namespace torch_pool
