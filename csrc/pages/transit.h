#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <thread>

namespace torch_pool {

/// Knows which threads have memory in transit: set aside under the pool's lock, while they call the
/// driver without it. Safe from any thread.
///
/// Note [Tickets and foreign code]. Other threads wait for an open ticket, and may hold the GIL
/// meanwhile. So a thread that has one must not call a user's allocator, which may need the GIL or
/// call the pool itself.
class Transit {
 public:
  /// Open from when the memory is set aside until the pool's accounts are whole again.
  class Ticket {
   public:
    explicit Ticket(Transit& transit);
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    /// Waits for the tickets that other threads opened before this one.
    void wait_for_earlier() const { transit_.wait_up_to(number_); }

   private:
    Transit& transit_;
    std::uint64_t number_;
  };

  enum class Moment : std::uint64_t {};

  [[nodiscard]] bool is_idle();
  [[nodiscard]] bool is_open_on_this_thread();
  [[nodiscard]] Moment now();
  /// Waits for the tickets that other threads have open. The caller must hold none itself, or two
  /// threads could wait for each other.
  void wait();
  /// As `wait`. True if another thread has had a ticket open at any time since `moment`.
  [[nodiscard]] bool wait_for_others_since(Moment moment);

 private:
  struct Closing {
    std::thread::id thread;
    std::uint64_t count = 0;
  };

  void wait_up_to(std::uint64_t number);

  std::mutex mutex_;
  std::condition_variable closed_;
  std::map<std::uint64_t, std::thread::id> open_;
  std::uint64_t opened_ = 0;
  Closing last_;
  Closing last_by_another_;  ///< The latest by any other thread than that of `last_`.
};

}  // namespace torch_pool
