#include "cooperation/wakeup_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>

#include "base/descriptor.h"
#include "base/errors.h"

namespace torch_pool {
namespace {

/// The version of the statuses, and a `Message`.
using Datagram = std::array<std::uint64_t, 2>;

int open_datagram_socket() { return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); }

/// Empty if the path is too long.
std::optional<sockaddr_un> address_of(const std::string& path) {
  sockaddr_un address{};
  if (path.size() >= sizeof address.sun_path) return std::nullopt;
  address.sun_family = AF_UNIX;
  std::ranges::copy(path, address.sun_path);
  return address;
}

bool is_from_this_user(const msghdr& header) {
  const cmsghdr* control = CMSG_FIRSTHDR(&header);
  if (control == nullptr || control->cmsg_type != SCM_CREDENTIALS) return false;
  ucred sender{};
  std::memcpy(&sender, CMSG_DATA(control), sizeof sender);
  return sender.uid == geteuid() || sender.uid == getuid();
}

}  // namespace

WakeupSocket::WakeupSocket(const std::filesystem::path& path) : socket_(open_datagram_socket) {
  const std::optional<sockaddr_un> address = address_of(path);
  if (!address) throw Error("the path is too long for a socket: " + path.string());
  const int on = 1;
  if (socket_.get() < 0 ||
      setsockopt(socket_.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof on) != 0 ||
      bind(socket_.get(), reinterpret_cast<const sockaddr*>(&*address), sizeof *address) != 0) {
    throw Error(with_reason("cannot listen at " + path.string(), errno));
  }
}

// Each message has a socket of its own, or those that a stopped job has not read would fill it up.
void WakeupSocket::send(const std::filesystem::path& path, Message message) {
  const std::optional<sockaddr_un> address = address_of(path);
  const Descriptor sender(open_datagram_socket());
  const Datagram datagram{JobStatus::kVersion, static_cast<std::uint64_t>(message)};
  if (!address || !sender.is_open()) return;
  sendto(sender.get(), datagram.data(), sizeof datagram, MSG_NOSIGNAL,
         reinterpret_cast<const sockaddr*>(&*address), sizeof *address);
}

std::optional<WakeupSocket::Message> WakeupSocket::listen(std::chrono::milliseconds timeout) const {
  constexpr int kMostAtOnce = 256;  // A flood must not keep the job from writing its status.
  pollfd watched{socket_.get(), POLLIN, 0};
  poll(&watched, 1, static_cast<int>(timeout.count()));
  std::optional<Message> strongest;
  for (int count = 0; count < kMostAtOnce; ++count) {
    Datagram message{};
    iovec payload{message.data(), sizeof message};
    // With room for the sender's identity alone, the kernel closes any descriptors that were sent.
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(ucred))> control{};
    msghdr header{nullptr, 0, &payload, 1, control.data(), control.size(), 0};
    const ssize_t size = recvmsg(socket_.get(), &header, MSG_CMSG_CLOEXEC);
    if (size < 0) break;
    if (size == sizeof message && (header.msg_flags & (MSG_TRUNC | MSG_CTRUNC)) == 0 &&
        is_from_this_user(header) && message[0] == JobStatus::kVersion &&
        message[1] <= static_cast<std::uint64_t>(Message::trim)) {
      strongest = std::max(strongest.value_or(Message::look), static_cast<Message>(message[1]));
    }
  }
  return strongest;
}

}  // namespace torch_pool
