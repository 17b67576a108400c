#include "pool/out_of_memory.h"

#include <sstream>

namespace torch_pool {
namespace {

constexpr Bytes kExbibyte = Bytes{1} << 60U;

std::string describe(const Shortage& s) {
  std::ostringstream text;
  text << "CUDA out of memory. Tried to allocate ";
  if (s.requested >= kExbibyte) return text.str() + "more than 1EB memory.";
  text << format_size(s.requested) << ". GPU " << s.device << " has a total capacity of "
       << format_size(s.capacity) << " of which " << format_size(s.device_free) << " is free. ";
  if (s.limit != kUnlimited) text << format_size(s.limit) << " allowed; ";
  text << "torch_pool holds " << format_size(s.held) << ": " << format_size(s.live) << " live, "
       << format_size(s.pending) << " waiting on streams, " << format_size(s.private_free)
       << " kept for CUDA graphs and private pools, and "
       << format_size(surplus(s.held, s.live + s.pending + s.private_free)) << " free. "
       << format_size(surplus(s.capacity, s.device_free + s.held))
       << " is used outside the pool, by CUDA itself, other libraries or other processes.";
  if (s.lacks_addresses) text << " The process is short of addresses; raise `ulimit -v`.";
  if (s.capturing) {
    text << " Memory in recent use cannot be reclaimed during a graph capture; call"
            " torch.cuda.empty_cache() before capturing.";
  }
  return text.str();
}

}  // namespace

OutOfMemory::OutOfMemory(const Shortage& shortage)
    : Error(describe(shortage)), shortage_(shortage) {}

}  // namespace torch_pool
