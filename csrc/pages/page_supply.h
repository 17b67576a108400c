#pragma once

#include <optional>
#include <string>

#include "pages/budget.h"
#include "pages/mapper.h"

namespace torch_pool {

/// Other processes that keep shared pages mapped. The device gets a page back only once they have
/// let go of it too. No call throws.
class PageHolders {
 public:
  virtual ~PageHolders() = default;
  /// Asks them to let go.
  virtual void recall(std::span<const PageName> pages) = 0;
  /// Waits until they have, for a bounded time.
  virtual void wait() = 0;
};

/// Creates pages, and gives them back to the driver. Safe from any thread.
class PageSupply {
 public:
  /// A page that counts against the limits until it is gone.
  struct Leaving {
    std::unique_ptr<Page> page;
    Grant grant;
  };
  using Batch = std::vector<Leaving>;

  PageSupply(PageCalls& driver, Mapper& mapper, Grants& grants, ActivityLog& activity)
      : driver_(driver), mapper_(mapper), grants_(grants), activity_(activity) {}

  /// Null if there is no room.
  [[nodiscard]] std::unique_ptr<Page> create(Bytes size, Place place);
  /// Adds `pages` to a batch for `release`. Makes no driver call.
  void retire(Pages pages, Batch& batch);
  /// Unmaps and releases each page. One that the driver does not take back is tried again by the
  /// next call.
  void release(Batch batch = {});

  /// From now on, `release` recalls shared pages from them.
  void set_holders(std::shared_ptr<PageHolders> holders);
  void wait_for_holders();

  /// Whether the device gives `size` bytes when it is asked, whatever it reports as free.
  [[nodiscard]] bool device_gives(Bytes size);

 private:
  [[nodiscard]] bool host_has_room(Bytes size);

  PageCalls& driver_;
  Mapper& mapper_;
  Grants& grants_;
  ActivityLog& activity_;
  SpinLock mutex_;
  Batch refused_;
  std::shared_ptr<PageHolders> holders_;
  Bytes host_credit_ = 0;  ///< May be created without asking the host how much it has.
};

/// Why the device has no host-backed pages, or nothing if it has. It tries one, because drivers
/// advertise what then fails.
[[nodiscard]] std::optional<std::string> trouble_with_host_pages(PageCalls& driver);

}  // namespace torch_pool
