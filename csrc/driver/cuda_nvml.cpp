#include "driver/cuda_nvml.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <span>

namespace torch_pool {
namespace {

// PyTorch's wheels do not bring `nvml.h`, so the little that is needed is declared here.
struct NvmlProcess {
  unsigned pid;
  unsigned long long memory;  ///< All ones where the platform does not say.
  unsigned gpu_instance;
  unsigned compute_instance;
};

template <typename... Arguments>
bool call_nvml(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
  return symbol != nullptr && reinterpret_cast<int (*)(Arguments...)>(symbol)(arguments...) == 0;
}

}  // namespace

std::optional<Bytes> nvml_process_memory(const char* bus_id) {
  static const bool started = call_nvml("nvmlInit_v2");
  void* device = nullptr;
  std::array<NvmlProcess, 256> processes{};
  unsigned count = processes.size();
  if (!started || !call_nvml("nvmlDeviceGetHandleByPciBusId_v2", bus_id, &device) ||
      !call_nvml("nvmlDeviceGetComputeRunningProcesses_v3", device, &count, processes.data())) {
    return std::nullopt;
  }
  for (const NvmlProcess& process : std::span(processes).first(count)) {
    if (static_cast<pid_t>(process.pid) == getpid() && process.memory != kUnlimited) {
      return process.memory;
    }
  }
  return std::nullopt;
}

}  // namespace torch_pool
