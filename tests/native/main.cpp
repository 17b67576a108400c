// Runs the tests named on the command line, or all of them.

#include <iostream>
#include <map>
#include <vector>

#include "harness.h"

namespace torch_pool::testing {
namespace {

std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

bool passes(const std::string& name) {
  try {
    tests().at(name)();
    return true;
  } catch (const Failure& failure) {
    std::cout << name << " failed: " << failure.message << '\n';
  } catch (const std::exception& error) {
    std::cout << name << " failed: " << error.what() << '\n';
  }
  return false;
}

}  // namespace

bool add_test(const char* name, void (*body)()) noexcept {
  return tests().emplace(name, body).second;
}

}  // namespace torch_pool::testing

int main(int count, char** arguments) {
  using namespace torch_pool::testing;
  std::vector<std::string> names(arguments + 1, arguments + count);
  if (names.empty()) {
    for (const auto& [name, body] : tests()) names.push_back(name);
  }
  bool all_pass = true;
  for (const std::string& name : names) all_pass = passes(name) && all_pass;
  return all_pass ? 0 : 1;
}
