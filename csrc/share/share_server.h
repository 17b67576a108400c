#pragma once

#include <filesystem>
#include <functional>
#include <thread>

#include "pool/pool.h"
#include "share/handle.h"
#include "share/messages.h"
#include "share/receivers.h"

namespace torch_pool {

/// Hands the pages of shared blocks to other processes, as descriptors over a Unix socket.
///
/// The socket lies in a folder that only this user can enter. Unlike `pidfd_getfd`, this needs no
/// privilege that a container might lack.
class ShareServer {
 public:
  /// The pool of a device, or null. Called on the server's thread.
  using FindPool = std::function<Pool*(int device)>;

  /// Throws `Error` if there is nowhere to put the socket.
  explicit ShareServer(FindPool find_pool);
  ShareServer(const ShareServer&) = delete;
  ShareServer& operator=(const ShareServer&) = delete;
  ~ShareServer();

  [[nodiscard]] std::string path() const;

  /// For a server that is never destroyed. Does nothing in a forked child.
  void remove_socket() const;
  /// Closes a forked child's copies of the sockets, which would hide the parent's death.
  void disown();

 private:
  void serve();
  /// Reads one message. False if no more requests will come on that connection.
  [[nodiscard]] bool hear(Channel& channel);
  void answer(const Channel& channel, const PageRequest& request) const;

  FindPool find_pool_;
  std::filesystem::path folder_;
  Descriptor listener_;
  Descriptor stop_;
  std::shared_ptr<Receivers> receivers_ = std::make_shared<Receivers>();
  std::mutex mutex_;  ///< Only a forked child competes with the thread for it.
  std::vector<Channel> askers_;
  std::thread thread_;
};

/// The handle for a share of `pool`. `socket` is asked for only if the share needs a server.
ShareHandle handle_for(const Pool& pool, const Share& share,
                       const std::function<std::string()>& socket);

}  // namespace torch_pool
