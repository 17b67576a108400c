#include "features/migration.h"

namespace torch_pool {

Migrations::Turn::Turn(Migrations& migrations, const std::function<std::vector<Space*>()>& choose)
    : migrations_(migrations) {
  Arena& arena = migrations_.arena_;
  Arena::Lock lock = arena.lock();
  while (migrations_.taken_) {
    lock.unlock();
    arena.transit().wait();
    lock.lock();
  }
  spaces_ = choose();
  ticket_.emplace(arena.transit());
  migrations_.taken_ = true;
  for (Space* space : spaces_) before_ = std::exchange(space->presence, Presence::changing);
  lock.unlock();
  ticket_->wait_for_earlier();
}

Migrations::Turn::~Turn() {
  const Arena::Lock lock = migrations_.arena_.lock();
  if (before_) finish(*before_);
  migrations_.taken_ = false;
}

void Migrations::Turn::finish(Presence presence) {
  for (Space* space : spaces_) space->presence = presence;
  before_.reset();
}

Stream Migrations::Turn::stream() const {
  std::optional<Stream>& stream = migrations_.stream_;
  if (!stream) stream = migrations_.order_.driver.create_stream();
  return *stream;
}

void Migrations::Turn::wait_for_copies() const {
  StreamCalls& driver = migrations_.order_.driver;
  if (const std::optional<Stream> stream = migrations_.stream_) {
    driver.insist([&] { wait_for(driver, *stream); });
  }
}

Migrations::~Migrations() {
  if (const std::optional<Stream> stream = stream_) {
    order_.driver.attempt([&] { order_.driver.destroy_stream(*stream); });
  }
}

void Migrations::wait_for_device(Stream current, const std::string& verb) {
  order_.captures.refresh(current);
  if (order_.driver.is_capturing(current) || !reclaimer_.drain()) {
    throw PauseError("cannot " + verb + " during a CUDA graph capture");
  }
}

}  // namespace torch_pool
