#include "share/imports.h"

#include "base/process.h"
#include "share/channel.h"
#include "share/handle.h"

namespace torch_pool {
namespace {

constexpr Channel::Seconds kReceiverPatience{60};

std::vector<ExportedPage> fetch_pages(const ShareHandle& handle, Bytes offset) {
  const std::optional<Channel> channel = Channel::connect(handle.location, kReceiverPatience);
  if (!channel) {
    throw Error("the sending process has exited; it must outlive the receiver's use of the tensor");
  }
  const PageRequest request{handle.device, handle.block, handle.serial, offset};
  channel->send(std::as_bytes(std::span(&request, 1)));
  PageReply reply;
  std::vector<Descriptor> descriptors =
      channel->receive(std::as_writable_bytes(std::span(&reply, 1)));
  reply.error.back() = '\0';
  if (descriptors.empty()) throw Error(reply.error.data());
  std::vector<ExportedPage> pages;
  pages.reserve(descriptors.size());
  for (Descriptor& descriptor : descriptors) {
    pages.push_back({reply.sizes.at(pages.size()), std::move(descriptor)});
  }
  return pages;
}

}  // namespace

/// Remembers how far it got, so that closing undoes exactly that, and can be tried again.
class Imports::Mapping {
 public:
  explicit Mapping(Pool& pool) : pool_(pool), driver_(pool.driver()) {}

  [[nodiscard]] Address start() const { return range_.start; }

  void open(const ShareHandle& handle) {
    is_segment_ = handle.is_segment;
    if (is_segment_) {
      range_ = {driver_.import_segment(handle.location), handle.size};
    } else {
      map_pages(handle);
      pool_.add_guest(range_);
    }
    in_use_ = true;
  }

  [[nodiscard]] bool try_close() {
    return driver_.attempt([&] { close(); });
  }

 private:
  void close() {
    if (in_use_) pool_.remove_guest(range_);
    in_use_ = false;
    for (; !pages_.empty(); pages_.pop_back()) {
      auto& [page, mapped] = pages_.back();
      if (mapped.size > 0) driver_.unmap(mapped);
      mapped.size = 0;
      driver_.release_page(page);
    }
    if (range_.size == 0) return;
    is_segment_ ? driver_.close_segment(range_.start) : driver_.free_addresses(range_);
  }

  void map_pages(const ShareHandle& handle) {
    const std::optional<Address> start = driver_.reserve_addresses(handle.size);
    if (!start) throw Error("this process has no addresses left; raise `ulimit -v`");
    range_ = {*start, handle.size};
    for (Bytes offset = 0; offset < handle.size;) {
      for (const auto& [size, descriptor] : fetch_pages(handle, offset)) {
        if (size == 0 || size > handle.size - offset) throw Error("the sender's pages do not fit");
        auto& [page, mapped] = pages_.emplace_back(driver_.import_page(descriptor, size), Range{});
        driver_.map({*start + offset, size}, page);
        mapped = {*start + offset, size};
        offset += size;
      }
    }
  }

  Pool& pool_;
  Driver& driver_;
  Range range_;
  std::vector<std::pair<PageHandle, Range>> pages_;
  bool is_segment_ = false;
  bool in_use_ = false;
};

Imports::Imports() = default;
Imports::~Imports() = default;

std::shared_ptr<void> Imports::open(Pool& pool, const std::string& handle) {
  const Key key{&pool, handle};
  {
    const std::scoped_lock lock(mutex_);
    const auto found = open_.find(key);
    if (auto known = found != open_.end() ? found->second.lock() : nullptr) return known;
  }
  auto mapping = std::make_unique<Mapping>(pool);
  try {
    mapping->open(ShareHandle::decode(handle));
  } catch (const Error& error) {
    close(key, std::move(mapping));
    throw Error(std::string("cannot open a shared CUDA tensor: ") + error.what());
  }
  void* start = to_pointer(mapping->start());
  std::shared_ptr<void> pointer(start, [this, key, owned = mapping.release()](void*) {
    if (!in_forked_child()) close(key, std::unique_ptr<Mapping>(owned));
  });
  const std::scoped_lock lock(mutex_);
  open_[key] = pointer;
  return pointer;
}

void Imports::close(const Key& key, std::unique_ptr<Mapping> mapping) {
  std::unique_lock lock(mutex_);
  if (const auto found = open_.find(key); found != open_.end() && found->second.expired()) {
    open_.erase(found);
  }
  std::vector<std::unique_ptr<Mapping>> closing = std::exchange(unclosed_, {});
  lock.unlock();
  closing.push_back(std::move(mapping));
  std::erase_if(closing, [](const auto& each) { return each->try_close(); });
  lock.lock();
  std::ranges::move(closing, std::back_inserter(unclosed_));
}

}  // namespace torch_pool
