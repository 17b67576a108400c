#include "share/channel.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>

namespace torch_pool {
namespace {

struct alignas(cmsghdr) Control {
  std::array<char, CMSG_SPACE(Channel::kMostDescriptors * sizeof(int))> bytes{};
};

/// Repeats a system call that a signal interrupted, and throws if it fails.
template <typename Call>
auto checked(const char* what, const Call& call) {
  for (;;) {
    const auto result = call();
    if (result >= 0) return result;
    if (errno == EAGAIN) throw Error("the other process does not answer");
    if (errno == EPIPE || errno == ECONNRESET) throw Channel::HungUp();
    if (errno != EINTR) throw Error(with_reason(what, errno));
  }
}

Descriptor open_socket() {
  return Descriptor(
      checked("socket", [] { return ::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0); }));
}

struct SocketAddress {
  explicit SocketAddress(const std::string& path) {
    if (path.size() >= sizeof address.sun_path) throw Error("the path is too long: " + path);
    address.sun_family = AF_UNIX;
    std::ranges::copy(path, address.sun_path);
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{};
};

msghdr header_for(iovec& payload, Control& control, std::size_t control_size) {
  msghdr header{};
  header.msg_iov = &payload;
  header.msg_iovlen = 1;
  header.msg_control = control.bytes.data();
  header.msg_controllen = control_size;
  return header;
}

}  // namespace

Channel::Channel(Descriptor socket, Patience patience) : socket_(std::move(socket)) {
  const timeval limit{patience.count() / 1000, patience.count() % 1000 * 1000};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    checked("setsockopt",
            [&] { return setsockopt(socket_.get(), SOL_SOCKET, option, &limit, sizeof limit); });
  }
}

Descriptor Channel::listen(const std::string& path) {
  Descriptor listener = open_socket();
  const SocketAddress address(path);
  checked("bind", [&] { return bind(listener.get(), address.get(), sizeof address.address); });
  checked("listen", [&] { return ::listen(listener.get(), SOMAXCONN); });
  return listener;
}

std::optional<Channel> Channel::connect(const std::string& path, Patience patience) {
  Channel channel(open_socket(), patience);
  const SocketAddress address(path);
  bool gone = false;
  checked("connect", [&] {
    const int result = ::connect(channel.socket_.get(), address.get(), sizeof address.address);
    gone = result < 0 && (errno == ECONNREFUSED || errno == ENOENT);
    return gone ? 0 : result;
  });
  if (gone) return std::nullopt;
  channel.require_same_user();
  return channel;
}

Channel Channel::accept(const Descriptor& listener, Patience patience) {
  const int number =
      checked("accept", [&] { return accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC); });
  Channel channel(Descriptor(number), patience);
  channel.require_same_user();
  return channel;
}

void Channel::require_same_user() const {
  ucred peer{};
  socklen_t size = sizeof peer;
  checked("getsockopt",
          [&] { return getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size); });
  if (peer.uid != geteuid()) throw Error("the other process belongs to another user");
}

void Channel::send_bytes(std::span<const std::byte> message,
                         std::span<const int> descriptors) const {
  TP_CHECK(descriptors.size() <= kMostDescriptors, "too many descriptors for one message");
  iovec payload{const_cast<std::byte*>(message.data()), message.size()};
  Control control;
  msghdr header =
      header_for(payload, control, descriptors.empty() ? 0 : CMSG_SPACE(descriptors.size_bytes()));
  if (cmsghdr* rights = CMSG_FIRSTHDR(&header)) {
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    std::memcpy(CMSG_DATA(rights), descriptors.data(), descriptors.size_bytes());
  }
  checked("sendmsg", [&] { return sendmsg(socket_.get(), &header, MSG_NOSIGNAL); });
}

std::vector<Descriptor> Channel::receive_bytes(std::span<std::byte> message) const {
  iovec payload{message.data(), message.size()};
  Control control;
  msghdr header = header_for(payload, control, control.bytes.size());
  const ssize_t size =
      checked("recvmsg", [&] { return recvmsg(socket_.get(), &header, MSG_CMSG_CLOEXEC); });
  std::vector<Descriptor> descriptors;
  const cmsghdr* rights = CMSG_FIRSTHDR(&header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights) + at, sizeof number);
      descriptors.emplace_back(number);
    }
  }
  if ((static_cast<unsigned>(header.msg_flags) & MSG_CTRUNC) != 0) {
    throw Error("this process has too many open files; raise `ulimit -n`");
  }
  if (size == 0) throw HungUp();
  if (static_cast<std::size_t>(size) != message.size() ||
      (static_cast<unsigned>(header.msg_flags) & MSG_TRUNC) != 0) {
    throw Error("the other process runs another release of torch_pool");
  }
  return descriptors;
}

bool Channel::is_readable(Patience patience) const {
  pollfd watched{socket_.get(), POLLIN, 0};
  return checked("poll", [&] { return poll(&watched, 1, static_cast<int>(patience.count())); }) > 0;
}

void Channel::hang_up() const { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace torch_pool
