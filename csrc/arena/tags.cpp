#include "arena/tags.h"

#include <mutex>
#include <set>

namespace torch_pool {
namespace {

struct TagNames {
  std::mutex mutex;
  std::set<std::string> names;
};

TagNames& tag_names() {
  static auto* const known = new TagNames;
  return *known;
}

}  // namespace

Tag make_tag(const std::string& name) {
  const std::scoped_lock lock(tag_names().mutex);
  return &*tag_names().names.insert(name).first;
}

Tag find_tag(const std::string& name) {
  const std::scoped_lock lock(tag_names().mutex);
  std::string known;
  for (const std::string& each : tag_names().names) {
    if (each == name) return &each;
    known += (known.empty() ? "the regions are '" : ", '") + each + "'";
  }
  throw PauseError("there is no region '" + name + "'; " +
                   (known.empty() ? "make one with `with torch_pool.region(tag):`" : known));
}

}  // namespace torch_pool
