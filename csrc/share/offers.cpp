#include "share/offers.h"

namespace torch_pool {

Offers::~Offers() {
  if (keeper_) keeper_->dismiss();
}

ShareHandle Offers::offer(Exports& exports, Share share) {
  if (share.pages.empty()) return {share.block.start, share.serial, {}, share.segment_token};
  const std::shared_ptr<Keeper> keeper = running_keeper();
  exports.set_receivers(keeper);
  keeper->keep(exports, share.pages);
  return {share.block.start, share.serial, std::move(share.pages), keeper->socket()};
}

std::shared_ptr<Keeper> Offers::running_keeper() {
  std::shared_ptr<Keeper> known = copy_under(mutex_, keeper_);
  if (known && !known->has_exited()) return known;
  std::shared_ptr<Keeper> started;
  runtime_.run_wait([&] { started = std::make_shared<Keeper>(runtime_); });
  const std::scoped_lock lock(mutex_);
  if (keeper_ == known) keeper_ = std::move(started);  // Otherwise another thread was quicker.
  return keeper_;
}

}  // namespace torch_pool
