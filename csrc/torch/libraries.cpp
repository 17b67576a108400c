#include "torch/libraries.h"

#include <sstream>

namespace torch_pool {

std::string Libraries::with_option(const std::string& options, bool on) {
  const std::string name = "expandable_segments";
  std::string result;
  std::istringstream items(options);
  for (std::string item; std::getline(items, item, ',');) {
    if (item.find(name) == std::string::npos) result += item + ",";
  }
  return result + name + (on ? ":True" : ":False");
}

}  // namespace torch_pool
