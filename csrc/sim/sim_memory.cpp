#include "sim/sim_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <cstring>
#include <fstream>

#include "base/errors.h"
#include "base/hash.h"

namespace torch_pool {
namespace {

constexpr Bytes kFileSize = Bytes{1} << 56U;  // Sparse, so offsets need never be reused.
constexpr int kUnbacked = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

/// Shared by every simulated device, because the kernel's limit is for the process.
std::atomic<long>& real_mappings_left() {
  static std::atomic<long> left = [] {
    long limit = 65530;
    std::ifstream("/proc/sys/vm/max_map_count") >> limit;
    return limit / 4;  // A mapping can split another in two, and the process needs some as well.
  }();
  return left;
}

void require(bool condition, const char* refusal) {
  if (!condition) throw DriverError(std::string("the simulated device refused: ") + refusal);
}

void require_system(bool succeeded, const char* call) {
  if (!succeeded) throw DriverError(with_reason(std::string("simulated device: ") + call, errno));
}

std::uint64_t identity_of(const Descriptor& descriptor) {
  struct stat status{};
  require_system(fstat(descriptor.get(), &status) == 0, "fstat");
  return status.st_ino;
}

bool covers(const std::map<Address, Bytes>& ranges, Range part) {
  const auto above = ranges.upper_bound(part.start);
  return above != ranges.begin() &&
         Range{std::prev(above)->first, std::prev(above)->second}.contains(part);
}

}  // namespace

SimMemory::SimMemory(const DeviceTraits& traits)
    : granularity_(traits.granularity),
      has_real_addresses_(traits.has_real_addresses),
      addresses_left_(traits.address_budget),
      file_(std::make_shared<File>()) {
  file_->descriptor = Descriptor(memfd_create("torch_pool", MFD_CLOEXEC));
  require_system(file_->descriptor.is_open(), "memfd_create");
  require_system(ftruncate(file_->descriptor.get(), kFileSize) == 0, "ftruncate");
  file_->identity = identity_of(file_->descriptor);
}

SimMemory::~SimMemory() {
  for (const auto& [start, size] : ranges_) return_addresses({start, size});
  for (const auto& [start, size] : pinned_) munmap(to_pointer(start), size);
  for (const auto& [start, mapping] : mappings_) real_mappings_left() += mapping.real ? 1 : 0;
}

std::optional<Address> SimMemory::reserve(Bytes size) {
  require(size > 0 && size % granularity_ == 0, "addresses come in whole pages");
  const std::optional<Address> start =
      size <= addresses_left_ ? take_addresses(size) : std::nullopt;
  if (!start) return std::nullopt;
  ranges_.emplace(*start, size);
  addresses_left_ -= size;
  return start;
}

std::optional<Address> SimMemory::take_addresses(Bytes size) {
  if (!has_real_addresses_)
    return std::exchange(next_invented_, next_invented_ + size + granularity_);
  void* padded = mmap(nullptr, size + granularity_, PROT_NONE, kUnbacked, -1, 0);
  if (padded == MAP_FAILED) return std::nullopt;
  const auto low = from_pointer<Address>(padded);
  const Address start{round_up(raw(low), granularity_)};
  if (start > low) munmap(padded, start - low);
  munmap(to_pointer(start + size), granularity_ - (start - low));
  return start;
}

void SimMemory::return_addresses(Range range) const {
  if (has_real_addresses_) munmap(to_pointer(range.start), range.size);
}

void SimMemory::unreserve(Range range) {
  const auto found = ranges_.find(range.start);
  require(found != ranges_.end() && found->second == range.size, "not a reserved range");
  require(!is_mapped(range), "the range still has mappings");
  return_addresses(range);
  ranges_.erase(found);
  addresses_left_ += range.size;
}

PageHandle SimMemory::create(Bytes size, Place place) {
  require(size > 0 && size % granularity_ == 0, "a page is a multiple of the granularity");
  (place == Place::device ? used_ : used_on_host_) += size;
  return add({file_, std::exchange(next_offset_, next_offset_ + size), size, 0, false, place});
}

void SimMemory::release(PageHandle handle) {
  const Page& doomed = page(handle);
  TP_CHECK(doomed.mappings == 0, "released a page that is still mapped, which frees nothing");
  if (doomed.file == file_) (doomed.place == Place::device ? used_ : used_on_host_) -= doomed.size;
  if (!doomed.shared) {
    fallocate(file_->descriptor.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              static_cast<off_t>(doomed.offset), static_cast<off_t>(doomed.size));
  }
  pages_.erase(handle);
}

// A descriptor names a page by its position in the file, so each export opens the file anew.
Descriptor SimMemory::export_page(PageHandle handle) {
  Page& exported = page(handle);
  const std::string path = "/proc/self/fd/" + std::to_string(exported.file->descriptor.get());
  Descriptor descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC));
  require_system(descriptor.is_open(), "open");
  require_system(lseek(descriptor.get(), static_cast<off_t>(exported.offset), SEEK_SET) >= 0,
                 "lseek");
  exported.shared = true;
  return descriptor;
}

PageHandle SimMemory::import_page(const Descriptor& descriptor, Bytes size) {
  const off_t offset = lseek(descriptor.get(), 0, SEEK_CUR);
  require_system(offset >= 0, "lseek");
  const std::uint64_t identity = identity_of(descriptor);
  std::shared_ptr<File> file = imported_files_[identity].lock();
  if (!file) {
    file = std::make_shared<File>();
    file->descriptor = Descriptor(fcntl(descriptor.get(), F_DUPFD_CLOEXEC, 0));
    require_system(file->descriptor.is_open(), "fcntl");
    file->identity = identity;
    imported_files_[identity] = file;
  }
  return add({file, static_cast<Bytes>(offset), size, 0, true});
}

std::optional<Address> SimMemory::pin(Bytes size) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, kUnbacked, -1, 0);
  if (start == MAP_FAILED) return std::nullopt;
  used_on_host_ += size;
  return pinned_.emplace(from_pointer<Address>(start), size).first->first;
}

void SimMemory::unpin(Range range) {
  require(pinned_.erase(range.start) == 1, "not pinned memory");
  munmap(to_pointer(range.start), range.size);
  used_on_host_ -= range.size;
}

bool SimMemory::is_pinned(Address address) const { return covers(pinned_, {address, 1}); }

bool SimMemory::is_reserved(Address address) const { return covers(ranges_, {address, 1}); }

void SimMemory::map(Range range, PageHandle handle) {
  Page& mapped = page(handle);
  require(range.size == mapped.size, "a page is mapped whole or not at all");
  require(raw(range.start) % granularity_ == 0, "the address is not aligned");
  require(covers(ranges_, range), "the addresses are not reserved");
  require(!is_mapped(range), "the addresses are mapped already");
  const bool real = has_real_addresses_ && real_mappings_left() > 0;
  if (real) {
    require_system(
        mmap(to_pointer(range.start), range.size, PROT_NONE, MAP_SHARED | MAP_FIXED,
             mapped.file->descriptor.get(), static_cast<off_t>(mapped.offset)) != MAP_FAILED,
        "mmap");
    --real_mappings_left();
  }
  mappings_.emplace(range.start, Mapping{&mapped, {}, real});
  ++mapped.mappings;
  mapped.was_unmapped = false;
}

void SimMemory::grant_access(Range range, std::span<const int> devices) {
  std::vector<std::pair<Range, Mapping*>> granted;
  Address cursor = range.start;
  while (cursor < range.end()) {
    const auto found = mappings_.find(cursor);
    require(found != mappings_.end(), "access is granted to mappings only");
    TP_CHECK(!found->second.page->was_unmapped, "see Note [Map before granting]");
    granted.emplace_back(Range{cursor, found->second.page->size}, &found->second);
    cursor = granted.back().first.end();
  }
  require(cursor == range.end(), "access is granted to whole mappings");
  for (const auto& [part, mapping] : granted) {
    mapping->devices.insert(devices.begin(), devices.end());
    if (mapping->real) mprotect(to_pointer(part.start), part.size, PROT_READ | PROT_WRITE);
  }
}

void SimMemory::unmap(Range range) {
  const auto found = mappings_.find(range.start);
  require(found != mappings_.end() && found->second.page->size == range.size, "not a mapping");
  if (found->second.real) {
    require_system(mmap(to_pointer(range.start), range.size, PROT_NONE, kUnbacked | MAP_FIXED, -1,
                        0) != MAP_FAILED,
                   "mmap");
    ++real_mappings_left();
  }
  --found->second.page->mappings;
  found->second.page->was_unmapped = true;
  mappings_.erase(found);
}

std::vector<Extent> SimMemory::translate(Range range, int device) const {
  std::vector<Extent> extents;
  for (const Piece& piece : pieces(range)) {
    TP_CHECK(piece.mapping->devices.contains(device), "the device has no access to the address");
    extents.push_back(
        {piece.mapping->page->file->identity, {Address{piece.offset}, piece.range.size}});
  }
  return extents;
}

void SimMemory::load(Address from, std::span<std::uint8_t> to) const {
  for (const auto& [mapping, range, offset] : pieces({from, to.size()})) {
    const std::span host = to.subspan(range.start - from, range.size);
    if (mapping->real) {
      std::memcpy(host.data(), to_pointer(range.start), range.size);
    } else {
      peek(range.start, host);
    }
  }
}

void SimMemory::store(Address to, std::span<const std::uint8_t> from) const {
  for (const auto& [mapping, range, offset] : pieces({to, from.size()})) {
    const std::uint8_t* host = from.data() + (range.start - to);
    if (mapping->real) {
      std::memcpy(to_pointer(range.start), host, range.size);
    } else {
      const int file = mapping->page->file->descriptor.get();
      require_system(pwrite(file, host, range.size, static_cast<off_t>(offset)) >= 0, "pwrite");
    }
  }
}

void SimMemory::copy(Address to, Range from) const {
  constexpr Bytes kStep = 64 * kKiB;
  std::vector<std::uint8_t> wanted;
  std::vector<std::uint8_t> found;
  for (Bytes done = 0; done < from.size; done += kStep) {
    wanted.resize(std::min(kStep, from.size - done));
    found.resize(wanted.size());
    peek(from.start + done, wanted);
    peek(to + done, found);
    if (wanted == found) continue;
    if (is_reserved(to)) {
      store(to + done, wanted);
    } else {
      std::memcpy(to_pointer(to + done), wanted.data(), wanted.size());
    }
  }
}

std::uint64_t SimMemory::hash(Range range) const {
  std::uint64_t sum = 0;
  std::vector<std::uint8_t> chunk;
  for (Bytes done = 0; done < range.size; done += chunk.size()) {
    chunk.resize(std::min(kMiB, range.size - done));
    peek(range.start + done, chunk);
    const std::string_view bytes(reinterpret_cast<const char*>(chunk.data()), chunk.size());
    sum = scattered(sum) + std::hash<std::string_view>{}(bytes);
  }
  return sum;
}

/// As `load`, but through the file, whose holes stay holes.
void SimMemory::peek(Address from, std::span<std::uint8_t> to) const {
  if (!is_reserved(from)) {
    std::memcpy(to.data(), to_pointer(from), to.size());
    return;
  }
  for (const auto& [mapping, range, offset] : pieces({from, to.size()})) {
    require_system(pread(mapping->page->file->descriptor.get(), to.data() + (range.start - from),
                         range.size, static_cast<off_t>(offset)) >= 0,
                   "pread");
  }
}

SimMemory::Page& SimMemory::page(PageHandle handle) {
  const auto found = pages_.find(handle);
  require(found != pages_.end(), "not a page");
  return found->second;
}

PageHandle SimMemory::add(Page page) {
  const PageHandle handle{next_handle_++};
  pages_.emplace(handle, std::move(page));
  return handle;
}

std::vector<SimMemory::Piece> SimMemory::pieces(Range range) const {
  std::vector<Piece> found;
  for (Address cursor = range.start; cursor < range.end(); cursor = found.back().range.end()) {
    const auto above = mappings_.upper_bound(cursor);
    TP_CHECK(above != mappings_.begin(), "the address is not mapped");
    const auto& [start, mapping] = *std::prev(above);
    const Address end = std::min(start + mapping.page->size, range.end());
    TP_CHECK(cursor < end, "the address is not mapped");
    found.push_back({&mapping, {cursor, end - cursor}, mapping.page->offset + (cursor - start)});
  }
  return found;
}

bool SimMemory::is_mapped(Range range) const {
  const auto above = mappings_.lower_bound(range.end());
  if (above == mappings_.begin()) return false;
  const auto& [start, mapping] = *std::prev(above);
  return start + mapping.page->size > range.start;
}

}  // namespace torch_pool
