#include "base/shared_folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "base/errors.h"

namespace torch_pool {

std::filesystem::path shared_folder() {
  const char* for_tests = std::getenv("TORCH_POOL_TEST_FOLDER");
  std::string path =
      for_tests != nullptr ? for_tests : "/dev/shm/torch_pool-" + std::to_string(geteuid());
  struct stat status{};
  if ((mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) || lstat(path.c_str(), &status) != 0)
    throw Error(with_reason("cannot make " + path, errno));
  if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
      (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    throw Error(path + " is not a folder that only this user can enter");
  }
  return path;
}

}  // namespace torch_pool
