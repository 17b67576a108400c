#pragma once

#include <optional>
#include <string>

#include "pages/budget.h"
#include "pages/mapper.h"

namespace torch_pool {

/// Creates pages, and gives them back to the driver. Safe from any thread.
class PageSupply {
 public:
  /// A page that counts against the limits until it is gone.
  struct Leaving {
    std::unique_ptr<Page> page;
    Grant grant;
  };
  using Batch = std::vector<Leaving>;

  PageSupply(PageCalls& driver, Mapper& mapper, Budget& budget, ActivityLog& activity)
      : driver_(driver), mapper_(mapper), budget_(budget), activity_(activity) {}

  /// Null if there is no room.
  [[nodiscard]] std::unique_ptr<Page> create(Bytes size, Place place);
  /// Adds `pages` to a batch for `release`. Makes no driver call.
  void retire(Pages pages, Batch& batch);
  /// Unmaps and releases each page. One that the driver does not take back is tried again by the
  /// next call.
  void release(Batch batch = {});

  /// Whether the device gives `size` bytes when it is asked, whatever it reports as free.
  [[nodiscard]] bool device_gives(Bytes size);

 private:
  [[nodiscard]] bool host_has_room(Bytes size);

  PageCalls& driver_;
  Mapper& mapper_;
  Budget& budget_;
  ActivityLog& activity_;
  SpinLock mutex_;
  Batch refused_;
  Bytes host_credit_ = 0;  ///< May be created without asking the host how much it has.
};

/// Why the device has no host-backed pages, or nothing if it has. It tries one, because drivers
/// advertise what then fails.
[[nodiscard]] std::optional<std::string> trouble_with_host_pages(PageCalls& driver);

}  // namespace torch_pool
