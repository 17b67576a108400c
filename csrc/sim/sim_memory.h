#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "driver/driver.h"

namespace torch_pool {

/// Bytes of physical memory, whichever addresses lead to them.
struct Extent {
  std::uint64_t file = 0;
  Range bytes;

  [[nodiscard]] bool overlaps(const Extent& other) const {
    return file == other.file && bytes.overlaps(other.bytes);
  }
};

/// The memory of a simulated device. Not thread-safe.
///
/// Pages are ranges of a sparse `memfd`, really mapped, so a wrong mapping corrupts real bytes and
/// a stale address faults. Near `vm.max_map_count`, further mappings exist on paper alone;
/// `load` and `store` reach those too. What the real driver refuses throws `DriverError`.
class SimMemory {
 public:
  explicit SimMemory(const DeviceTraits& traits);
  SimMemory(const SimMemory&) = delete;
  SimMemory& operator=(const SimMemory&) = delete;
  ~SimMemory();

  [[nodiscard]] Bytes used() const { return used_; }
  [[nodiscard]] Bytes used_on_host() const { return used_on_host_; }
  /// Pages, mappings and ranges of addresses not yet given back.
  [[nodiscard]] std::size_t resources() const {
    return pages_.size() + mappings_.size() + ranges_.size() + pinned_.size();
  }

  [[nodiscard]] std::optional<Address> reserve(Bytes size);
  void unreserve(Range range);

  [[nodiscard]] PageHandle create(Bytes size, Place place = Place::device);
  void release(PageHandle handle);
  [[nodiscard]] Descriptor export_page(PageHandle handle);
  [[nodiscard]] PageHandle import_page(const Descriptor& descriptor, Bytes size);

  [[nodiscard]] std::optional<Address> pin(Bytes size);
  void unpin(Range range);
  [[nodiscard]] bool is_pinned(Address address) const;
  /// Whether the address lies in a reserved range, and not in the host's own memory.
  [[nodiscard]] bool is_reserved(Address address) const;

  void map(Range range, PageHandle handle);
  void grant_access(Range range, std::span<const int> devices);
  void unmap(Range range);

  /// The memory under `range`. Throws `std::logic_error` where a kernel on `device` would fault.
  [[nodiscard]] std::vector<Extent> translate(Range range, int device) const;
  void load(Address from, std::span<std::uint8_t> to) const;
  void store(Address to, std::span<const std::uint8_t> from) const;
  /// Either end may be on the host. Bytes that are equal already are not written, and cost no RAM.
  void copy(Address to, Range from) const;
  [[nodiscard]] std::uint64_t hash(Range range) const;

 private:
  struct File {
    Descriptor descriptor;
    std::uint64_t identity = 0;
  };
  struct Page {
    std::shared_ptr<File> file;
    Bytes offset = 0;
    Bytes size = 0;
    int mappings = 0;
    bool shared = false;
    Place place = Place::device;
    bool was_unmapped = false;  ///< Since it was last mapped.
  };
  struct Mapping {
    Page* page = nullptr;
    std::set<int> devices;
    bool real = false;
  };
  /// The part of one mapping that lies in a range.
  struct Piece {
    const Mapping* mapping = nullptr;
    Range range;
    Bytes offset = 0;  ///< In the file.
  };

  [[nodiscard]] std::optional<Address> take_addresses(Bytes size);
  void return_addresses(Range range) const;
  [[nodiscard]] Page& page(PageHandle handle);
  [[nodiscard]] PageHandle add(Page page);
  [[nodiscard]] std::vector<Piece> pieces(Range range) const;
  void peek(Address from, std::span<std::uint8_t> to) const;
  [[nodiscard]] bool is_mapped(Range range) const;

  Bytes granularity_;
  bool has_real_addresses_;
  Address next_invented_{Bytes{1} << 48U};  ///< Above all that the process has.
  Bytes addresses_left_;
  Bytes used_ = 0;
  Bytes used_on_host_ = 0;
  Bytes next_offset_ = 0;
  std::uint64_t next_handle_ = 1;
  std::shared_ptr<File> file_;
  std::map<std::uint64_t, std::weak_ptr<File>> imported_files_;
  std::map<PageHandle, Page> pages_;
  std::map<Address, Mapping> mappings_;
  std::map<Address, Bytes> ranges_;
  std::map<Address, Bytes> pinned_;
};

}  // namespace torch_pool
