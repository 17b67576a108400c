#pragma once

#include <memory>
#include <vector>

#include "driver/memory_calls.h"

namespace torch_pool {

/// One physical page. It has one owner at a time: the transaction that creates it, then the page
/// table, then the batch that gives it back.
struct Page {
  Page(PageHandle handle, Bytes size, Place place) : handle(handle), size(size), place(place) {}
  Page(const Page&) = delete;
  Page& operator=(const Page&) = delete;

  const PageHandle handle;
  const Bytes size;
  const Place place;
  // Only the `Mapper` uses these.
  std::vector<Address> mappings;
  bool was_unmapped = false;  ///< From some address, since it was last mapped.
};

using Pages = std::vector<std::unique_ptr<Page>>;

}  // namespace torch_pool
