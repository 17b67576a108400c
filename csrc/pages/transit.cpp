#include "pages/transit.h"

#include <algorithm>
#include <ranges>

#include "base/spin_lock.h"

namespace torch_pool {

Transit::Ticket::Ticket(Transit& transit) : transit_(transit) {
  const std::scoped_lock lock(transit_.mutex_);
  number_ = ++transit_.opened_;
  transit_.open_.emplace(number_, std::this_thread::get_id());
}

Transit::Ticket::~Ticket() {
  const std::scoped_lock lock(transit_.mutex_);
  transit_.open_.erase(number_);
  const Closing closing{std::this_thread::get_id(), transit_.last_.count + 1};
  if (closing.thread != transit_.last_.thread) transit_.last_by_another_ = transit_.last_;
  transit_.last_ = closing;
  transit_.closed_.notify_all();
}

bool Transit::is_idle() {
  const std::scoped_lock lock(mutex_);
  return open_.empty();
}

bool Transit::is_open_on_this_thread() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count(std::views::values(open_), std::this_thread::get_id()) > 0;
}

Transit::Moment Transit::now() { return Moment{copy_under(mutex_, last_).count}; }

void Transit::wait() { wait_up_to(copy_under(mutex_, opened_)); }

bool Transit::wait_for_others_since(Moment moment) {
  wait();
  const std::scoped_lock lock(mutex_);
  const Closing& other = last_.thread == std::this_thread::get_id() ? last_by_another_ : last_;
  return Moment{other.count} > moment;
}

void Transit::wait_up_to(std::uint64_t number) {
  std::unique_lock lock(mutex_);
  closed_.wait(lock, [&] {
    return std::all_of(open_.begin(), open_.upper_bound(number), [](const auto& ticket) {
      return ticket.second == std::this_thread::get_id();
    });
  });
}

}  // namespace torch_pool
