// A driver that has GPU_COUNT devices, and notes each process that starts it in the file STARTS.

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <string>

// NOLINTBEGIN(readability-identifier-naming): these are the driver's names.
extern "C" {

int cuInit(unsigned /*flags*/) {
  std::ofstream(std::getenv("STARTS"), std::ios::app) << getpid() << '\n';
  return 0;
}

int cuDeviceGetCount(int* count) {
  *count = std::stoi(std::getenv("GPU_COUNT"));
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
