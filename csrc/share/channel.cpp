#include "share/channel.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace torch_pool {
namespace {

constexpr int kTimeoutSeconds = 60;
constexpr const char* kSilent = "the other process does not answer";

struct alignas(cmsghdr) Control {
  std::array<char, CMSG_SPACE(Channel::kMostDescriptors * sizeof(int))> bytes{};
};

/// Repeats a system call that a signal interrupted, and throws if it fails.
template <typename Call>
auto checked(const char* what, const Call& call) {
  for (;;) {
    const auto result = call();
    if (result >= 0) return result;
    if (errno == EAGAIN) throw Error(kSilent);
    if (errno == EPIPE || errno == ECONNRESET) throw Channel::HungUp();
    if (errno != EINTR) throw Error(with_reason(what, errno));
  }
}

int open_socket() { return ::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0); }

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

Channel::Channel() : socket_(std::make_unique<Uninherited>(open_socket)) {
  if (socket_->get() < 0) throw Error(with_reason("socket", errno));
  const timeval limit{kTimeoutSeconds, 0};
  checked("setsockopt", [&] {
    return setsockopt(socket_->get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  });
}

Descriptor Channel::listen(const std::string& path) {
  Descriptor listener(checked("socket", open_socket));
  const SocketAddress address(path);
  checked("bind", [&] { return bind(listener.get(), address.get(), sizeof address.address); });
  checked("listen", [&] { return ::listen(listener.get(), SOMAXCONN); });
  return listener;
}

std::optional<Channel> Channel::connect(const std::string& path) {
  Channel channel;
  const SocketAddress address(path);
  bool gone = false;
  checked("connect", [&] {
    const int result = ::connect(channel.socket_->get(), address.get(), sizeof address.address);
    gone = result < 0 && (errno == ECONNREFUSED || errno == ENOENT);
    return gone ? 0 : result;
  });
  if (gone) return std::nullopt;
  channel.require_same_user();
  return channel;
}

void Channel::require_same_user() const {
  ucred peer{};
  socklen_t size = sizeof peer;
  checked("getsockopt",
          [&] { return getsockopt(socket_->get(), SOL_SOCKET, SO_PEERCRED, &peer, &size); });
  if (peer.uid != geteuid()) throw Error("the other process belongs to another user");
}

void Channel::send(const Words& words, std::span<const Descriptor> descriptors) const {
  TP_CHECK(words.size() <= kMostWords && descriptors.size() <= kMostDescriptors,
           "too much for one message");
  std::vector<int> numbers(descriptors.size());
  std::ranges::transform(descriptors, numbers.begin(), &Descriptor::get);
  const std::size_t size = std::span(numbers).size_bytes();
  iovec payload{const_cast<std::uint64_t*>(words.data()), std::span(words).size_bytes()};
  Control control;
  msghdr header = header_for(payload, control, size == 0 ? 0 : CMSG_SPACE(size));
  if (cmsghdr* rights = CMSG_FIRSTHDR(&header)) {
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(size);
    std::memcpy(CMSG_DATA(rights), numbers.data(), size);
  }
  checked("sendmsg", [&] { return sendmsg(socket_->get(), &header, MSG_NOSIGNAL); });
}

Channel::Words Channel::receive(std::vector<Descriptor>* descriptors) const {
  Words words(kMostWords);
  iovec payload{words.data(), std::span(words).size_bytes()};
  Control control;
  msghdr header = header_for(payload, control, control.bytes.size());
  const ssize_t size =
      checked("recvmsg", [&] { return recvmsg(socket_->get(), &header, MSG_CMSG_CLOEXEC); });
  std::vector<Descriptor> came;
  const cmsghdr* rights = CMSG_FIRSTHDR(&header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights) + at, sizeof number);
      came.emplace_back(number);
    }
  }
  if ((static_cast<unsigned>(header.msg_flags) & MSG_CTRUNC) != 0) {
    throw Error("this process has too many open files; raise `ulimit -n`");
  }
  words.resize(static_cast<std::size_t>(size) / sizeof words.front());
  if (words.empty()) throw HungUp();
  if (descriptors != nullptr) *descriptors = std::move(came);
  return words;
}

void Channel::await_answer() const {
  // One long wait would also count the time for which the whole job was suspended.
  for (int waited = 0; waited < kTimeoutSeconds; ++waited) {
    if (is_readable(std::chrono::seconds(1))) return;
  }
  hang_up();
  throw Error(kSilent);
}

bool Channel::is_readable(std::chrono::milliseconds time) const {
  return is_ready_for(POLLIN, time);
}

bool Channel::is_writable() const { return is_ready_for(POLLOUT); }
bool Channel::has_hung_up() const { return is_ready_for(POLLRDHUP); }

bool Channel::is_ready_for(short events, std::chrono::milliseconds time) const {
  pollfd watched{socket_->get(), events, 0};
  return checked("poll", [&] { return poll(&watched, 1, static_cast<int>(time.count())); }) > 0;
}

void Channel::hang_up() const { shutdown(socket_->get(), SHUT_RDWR); }

}  // namespace torch_pool
