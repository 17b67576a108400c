#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "pool/pool.h"

namespace torch_pool {

/// Memory of other processes that is mapped into this one. Safe from any thread.
/// It must outlive the pointers that it returns, and the pools must outlive it.
class Imports {
 public:
  Imports();
  Imports(const Imports&) = delete;
  Imports& operator=(const Imports&) = delete;
  ~Imports();

  /// Maps the pages that a handle names, and no others, for the device of `pool`. The mapping goes
  /// with the last copy of the pointer. Throws `Error` if the sender is gone or has freed the
  /// block.
  [[nodiscard]] std::shared_ptr<void> open(Pool& pool, const std::string& handle);

 private:
  class Mapping;
  using Key = std::pair<const Pool*, std::string>;

  void close(const Key& key, std::unique_ptr<Mapping> mapping);

  std::mutex mutex_;
  std::map<Key, std::weak_ptr<void>> open_;
  std::vector<std::unique_ptr<Mapping>> unclosed_;  ///< Put off by a capture or a failed call.
};

}  // namespace torch_pool
