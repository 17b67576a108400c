#pragma once

#include "guard/standing.h"
#include "guard/ticker.h"

namespace torch_pool {

/// Gives memory up for the neighbours, and brings live memory back afterwards. Safe from any
/// thread.
///
/// Giving waits for the device, so it has a thread of its own. That thread never needs the GIL.
class Lender {
 public:
  Lender(Pool& pool, Standing& standing, const Host& host)
      : pool_(pool), standing_(standing), host_(host) {}

  /// Starts on what `demands` asks of the job whose card is `self`.
  void hear(const Card& self, const Demands& demands);
  /// The same for `torch-pool trim`.
  void trim();
  /// For a thread that is in line, and so touches no memory itself. It moves live memory to the
  /// host until the job holds only `keep`, unless another thread may be using it.
  void evict_while_waiting(Bytes keep, const Caller& caller);
  /// Brings back what there is room for. False if another thread may be using it.
  bool bring_back(const Caller& caller);
  /// As `Standing::admit`, for the job whose card was `self`. False while its live memory is
  /// leaving.
  [[nodiscard]] bool admit(const Card& self);
  /// Waits until no live memory is moving, and opens a `turn()` block.
  void enter_block();
  void stop() { ticker_.stop(); }

 private:
  void give();
  void evict(Bytes keep, const Caller& caller);
  /// False, without running `step`, if something may touch the job's memory.
  bool while_untouched(const std::function<void()>& step);

  Pool& pool_;
  Standing& standing_;
  const Host& host_;
  std::mutex moving_;  ///< Held while memory is given up or brought back.
  std::atomic<bool> wants_trim_{false};
  Ticker ticker_{[this] {
    give();
    return std::nullopt;
  }};
};

}  // namespace torch_pool
