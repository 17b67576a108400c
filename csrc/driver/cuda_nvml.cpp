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

/// Null if NVML does not know it.
void* nvml_device_at(const std::string& bus_id) {
  static const bool started = call_nvml("nvmlInit_v2");
  void* device = nullptr;
  const bool found =
      started && call_nvml("nvmlDeviceGetHandleByPciBusId_v2", bus_id.c_str(), &device);
  return found ? device : nullptr;
}

}  // namespace

std::optional<Bytes> nvml_free_memory(const std::string& bus_id) {
  struct {
    unsigned long long total, free, used;
  } memory{};
  void* device = nvml_device_at(bus_id);
  if (device == nullptr || !call_nvml("nvmlDeviceGetMemoryInfo", device, &memory)) {
    return std::nullopt;
  }
  return memory.free;
}

std::optional<Bytes> nvml_process_memory(const std::string& bus_id) {
  void* device = nvml_device_at(bus_id);
  std::array<NvmlProcess, 256> processes{};
  unsigned count = processes.size();
  if (device == nullptr ||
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
