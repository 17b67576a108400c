#pragma once

#include <memory>
#include <vector>

#include "driver/memory_calls.h"

namespace torch_pool {

/// Tells other processes one page of this process from all its others, past and future.
enum class PageName : std::uint64_t {};
inline constexpr PageName kUnnamed{};

struct SharedPage {
  PageName name = kUnnamed;
  Range home;  ///< In the process that owns it.

  bool operator==(const SharedPage&) const = default;
};

/// One physical page. It has one owner at a time: the transaction that creates it, then the page
/// table, then the batch that gives it back.
struct Page {
  Page(PageHandle handle, Bytes size, Place place) : handle(handle), size(size), place(place) {}
  Page(const Page&) = delete;
  Page& operator=(const Page&) = delete;

  const PageHandle handle;
  const Bytes size;
  const Place place;
  // Only the `Mapper` changes these.
  PageName name = kUnnamed;  ///< It gets one when it is first shared.
  std::vector<Address> mappings;
  Address window{};           ///< Addresses that only this host page has, or zero.
  bool was_unmapped = false;  ///< From some address, since it was last mapped.
};

using Pages = std::vector<std::unique_ptr<Page>>;

}  // namespace torch_pool
