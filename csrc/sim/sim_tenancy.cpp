#include "sim/sim_tenancy.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "base/errors.h"

namespace torch_pool {
namespace {

constexpr std::size_t kSlots = 256;

/// Locks a slot, or only looks, as `command` says. False if another process has it.
bool lock_slot(const Descriptor& file, std::size_t slot, int command) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = static_cast<off_t>(slot);
  lock.l_len = 1;
  return fcntl(file.get(), command, &lock) == 0 &&
         (command == F_OFD_SETLK || lock.l_type == F_UNLCK);
}

}  // namespace

SimTenancy::SimTenancy(const std::filesystem::path& file)
    : file_(open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, S_IRUSR | S_IWUSR)) {
  constexpr Bytes kSize = kSlots * sizeof(Bytes);
  if (!file_.is_open() || ftruncate(file_.get(), kSize) != 0)
    throw Error(with_reason("cannot use " + file.string(), errno));
  while (!lock_slot(file_, own_, F_OFD_SETLK)) {
    if (++own_ == kSlots) throw Error("too many processes share the simulated device");
  }
  void* start = mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (start == MAP_FAILED) throw Error(with_reason("cannot map " + file.string(), errno));
  slots_ = {static_cast<std::atomic<Bytes>*>(start), kSlots};
  set_used(0);
}

SimTenancy::~SimTenancy() { munmap(slots_.data(), slots_.size_bytes()); }

Bytes SimTenancy::used_by_others() const {
  Bytes total = 0;
  for (std::size_t slot = 0; slot < kSlots; ++slot) {
    const Bytes used = slots_[slot];
    if (used > 0 && slot != own_ && !lock_slot(file_, slot, F_OFD_GETLK)) total += used;
  }
  return total;
}

}  // namespace torch_pool
