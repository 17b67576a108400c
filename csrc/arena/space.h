#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "arena/tags.h"
#include "heap/heap.h"
#include "ledger/stats.h"

namespace torch_pool {

enum class Backing : std::uint8_t {
  paged,  ///< Pages that the pool maps, and may move while they are idle.
  plain,  ///< Whole segments from `cudaMalloc` or a user's allocator.
};

/// A user's allocator. It is foreign code, so it never runs under the pool's lock.
struct SegmentSource {
  std::function<std::optional<Address>(Bytes)> allocate;
  std::function<void(Address)> free;
};

struct Footprint {
  Bytes held = 0;       ///< Backed addresses, whether their pages are on the device or not.
  Bytes used = 0;       ///< Live or pending.
  Bytes peak_used = 0;  ///< Since the last trim.
};

struct Space;

/// The heap for one kind of request in one space.
struct Area : Heap {
  Area(Space& space, Footprint& footprint, Backing backing, SizeClass size_class)
      : space(space), footprint(footprint), backing(backing), size_class(size_class) {}

  /// Whether its blocks may lack the pages that its heap counts on.
  [[nodiscard]] bool is_absent() const;

  Space& space;
  Footprint& footprint;
  const Backing backing;
  const SizeClass size_class;
  /// The order in which its plain segments were made. NCCL registers them in that order on all
  /// ranks.
  std::map<Address, std::int32_t> segment_serials;
};

inline Area& area_of(const Block& block) { return static_cast<Area&>(*block.heap); }

enum class Role : std::uint8_t { main, spill, region, private_pool };

/// Where the pages of a space are.
enum class Presence : std::uint8_t {
  present,
  changing,  ///< One thread is pausing, resuming or unspilling it, and the others wait.
  paused,
};

/// A part of the pool with addresses of its own.
struct Space : std::enable_shared_from_this<Space> {
  Space(PoolId id, Role role) : id(std::move(id)), role(role) {}

  [[nodiscard]] Area& area(Backing backing, SizeClass size_class) {
    auto& slot = areas_[static_cast<std::size_t>(backing)][static_cast<std::size_t>(size_class)];
    if (!slot) [[unlikely]] {
      add_area(slot, backing, size_class);
    }
    return *slot;
  }

  /// The addresses of the main space's loans, where no hit looks. See Note [Loans].
  [[nodiscard]] Area& loan_area() {
    if (!loans_) add_area(loans_, Backing::paged, SizeClass::large);
    return *loans_;
  }

  /// The main space's blocks that lie within one page each. No hit looks there either. See Note
  /// [Private pages].
  [[nodiscard]] Area& private_page_area() {
    if (!private_pages_) add_area(private_pages_, Backing::paged, SizeClass::large);
    return *private_pages_;
  }
  /// Whether it ever had any.
  [[nodiscard]] bool has_private_pages() const { return private_pages_ != nullptr; }
  [[nodiscard]] bool has_private_pages(const Heap& heap) const {
    return &heap == private_pages_.get();
  }

  /// The areas that were ever used, of one backing or of both.
  [[nodiscard]] std::span<Area* const> areas(std::optional<Backing> backing = std::nullopt) const {
    const std::span all(listed_.data(), count_);
    if (!backing) return all;
    return std::ranges::equal_range(all, *backing, {}, &Area::backing);
  }

  [[nodiscard]] bool is_main() const { return role == Role::main; }
  /// Whether its blocks are used in the order of their streams. A graph replays on any stream.
  [[nodiscard]] bool is_eager() const { return role != Role::private_pool; }
  [[nodiscard]] bool is_present() const { return presence == Presence::present; }
  /// A graph may replay over a retained space's memory, free or not, without telling the pool.
  [[nodiscard]] bool is_retained() const { return references > 0; }
  /// Whether its idle pages may move or be released.
  [[nodiscard]] bool can_give() const { return !is_retained() && is_present(); }
  [[nodiscard]] Bytes free_bytes() const {
    return paged.held + plain.held - paged.used - plain.used;
  }

  const PoolId id;  ///< As PyTorch sees it, to which spilled blocks are part of the main pool.
  const Role role;
  Presence presence = Presence::present;
  bool serves_on_oom = false;
  bool whole_segments = false;
  int references = 0;
  Tag tag = nullptr;
  std::shared_ptr<SegmentSource> source;
  Footprint paged;
  Footprint plain;

 private:
  [[gnu::noinline]] void add_area(std::unique_ptr<Area>& slot, Backing backing, SizeClass kind) {
    slot = std::make_unique<Area>(*this, backing == Backing::paged ? paged : plain, backing, kind);
    count_ = 0;
    if (loans_) listed_.at(count_++) = loans_.get();
    if (private_pages_) listed_.at(count_++) = private_pages_.get();
    for (const auto& pair : areas_) {
      for (const auto& area : pair) {
        if (area) listed_.at(count_++) = area.get();
      }
    }
  }

  std::array<std::array<std::unique_ptr<Area>, 2>, 2> areas_;
  std::unique_ptr<Area> loans_;
  std::unique_ptr<Area> private_pages_;
  std::array<Area*, 6> listed_{};
  std::size_t count_ = 0;
};

inline bool has_private_pages(const Area& area) { return area.space.has_private_pages(area); }

inline bool Area::is_absent() const { return backing == Backing::paged && !space.is_present(); }

/// Whether a stream may take its own idle pages from one space to the other at once. Pages enter
/// and leave a private pool only when they are idle on every stream.
inline bool share_order(const Space& a, const Space& b) { return a.is_eager() && b.is_eager(); }

}  // namespace torch_pool
