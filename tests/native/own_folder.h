#pragma once

#include <cstdlib>
#include <filesystem>

#include "harness.h"

namespace torch_pool::testing {

/// A shared folder for one test alone. Make it before any thread starts.
struct OwnFolder {
  OwnFolder() {
    std::string name = "/tmp/torch_pool-test-XXXXXX";
    EXPECT(mkdtemp(name.data()) != nullptr);
    path = name;
    setenv("TORCH_POOL_TEST_FOLDER", name.c_str(), 1);
  }
  OwnFolder(const OwnFolder&) = delete;
  OwnFolder& operator=(const OwnFolder&) = delete;
  ~OwnFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  [[nodiscard]] std::ptrdiff_t count() const {
    return std::distance(std::filesystem::directory_iterator(path), {});
  }

  std::filesystem::path path;
};

}  // namespace torch_pool::testing
