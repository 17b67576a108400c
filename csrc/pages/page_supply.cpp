#include "pages/page_supply.h"

namespace torch_pool {

std::unique_ptr<Page> PageSupply::create(Bytes size, Place place) {
  if (place == Place::host && !host_has_room(size)) return nullptr;
  const std::optional<PageHandle> handle =
      place == Place::device ? driver_.create_page(size) : driver_.create_host_page(size);
  if (!handle) return nullptr;
  activity_.count(&Activity::pages_created);
  return std::make_unique<Page>(*handle, size, place);
}

/// The driver takes host memory until the kernel kills someone, and other ranks take it too.
bool PageSupply::host_has_room(Bytes size) {
  constexpr Bytes kMostHostCredit = 128 * kMiB;
  std::unique_lock lock(mutex_);
  if (host_credit_ < size) {
    lock.unlock();
    const Bytes spare = driver_.host_memory().spare();
    lock.lock();
    host_credit_ = std::min(spare, std::max(size, kMostHostCredit));
  }
  if (host_credit_ < size) return false;
  host_credit_ -= size;
  return true;
}

void PageSupply::retire(Pages pages, Batch& batch) {
  for (std::unique_ptr<Page>& page : pages) {
    Grant grant = grants_.leaving(page->size, page->place);
    batch.push_back({std::move(page), std::move(grant)});
  }
}

void PageSupply::release(Batch batch) {
  std::unique_lock lock(mutex_);
  std::ranges::move(std::exchange(refused_, {}), std::back_inserter(batch));
  lock.unlock();
  if (batch.empty()) return;
  const ActivityLog::Timer timer(activity_);
  std::vector<PageName> shared;
  std::erase_if(batch, [&](const Leaving& leaving) {
    return driver_.attempt([&] {
      mapper_.unmap_everywhere(*leaving.page);
      driver_.release_page(leaving.page->handle);
      activity_.count(&Activity::pages_released);
      if (leaving.page->name != kUnnamed) shared.push_back(leaving.page->name);
    });
  });
  if (const auto holders = copy_under(mutex_, holders_)) holders->recall(shared);
  lock.lock();
  std::ranges::move(batch, std::back_inserter(refused_));
}

void PageSupply::set_holders(std::shared_ptr<PageHolders> holders) {
  const std::scoped_lock lock(mutex_);
  holders_.swap(holders);
}

void PageSupply::wait_for_holders() {
  if (const auto holders = copy_under(mutex_, holders_)) holders->wait();
}

bool PageSupply::device_gives(Bytes size) {
  const std::optional<PageHandle> page =
      driver_.create_page(round_up(size, driver_.traits().granularity));
  if (page) driver_.insist([&] { driver_.release_page(*page); });
  return page.has_value();
}

std::optional<std::string> trouble_with_host_pages(PageCalls& driver) {
  std::optional<PageHandle> page;
  try {
    page = driver.create_host_page(driver.traits().granularity);
  } catch (const DriverError& error) {
    return error.what();
  }
  if (page) driver.insist([&] { driver.release_page(*page); });
  return std::nullopt;
}

}  // namespace torch_pool
