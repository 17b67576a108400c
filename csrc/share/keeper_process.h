#pragma once

#include <string>
#include <vector>

#include "share/channel.h"

namespace torch_pool {

/// A keeper that is running. It exits and removes its socket when `channel` closes.
struct KeeperProcess {
  std::string socket;  ///< In a folder that only this user can enter.
  Channel channel;
};

/// Throws `Error` if there is nowhere to put the socket, or the command fails.
[[nodiscard]] KeeperProcess start_keeper(std::vector<std::string> command);

}  // namespace torch_pool
