#pragma once

#include <functional>
#include <optional>

#include "growth/reclaimer.h"

namespace torch_pool {

/// What pausing, resuming and unspilling share. Only one of them runs at a time.
class Migrations {
 public:
  /// One of them. While it lasts, its spaces are changing, so other threads leave their pages alone
  /// and wait to allocate there. Frees go on.
  class Turn {
   public:
    /// Waits for its turn. `choose` runs under the lock, and may throw.
    Turn(Migrations& migrations, const std::function<std::vector<Space*>()>& choose);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    /// Unless `finish` was called, each space becomes what it was.
    ~Turn();

    [[nodiscard]] const std::vector<Space*>& spaces() const { return spaces_; }
    /// Needs the lock.
    void finish(Presence presence);
    /// The stream to copy on.
    [[nodiscard]] Stream stream() const;
    void wait_for_copies() const;

   private:
    Migrations& migrations_;
    std::optional<Transit::Ticket> ticket_;
    std::vector<Space*> spaces_;
    std::optional<Presence> before_;
  };

  Migrations(Arena& arena, StreamOrder& order, Reclaimer& reclaimer)
      : arena_(arena), order_(order), reclaimer_(reclaimer) {}
  Migrations(const Migrations&) = delete;
  Migrations& operator=(const Migrations&) = delete;
  ~Migrations();

  /// Whether one is under way. Needs the lock.
  [[nodiscard]] bool is_taken() const { return taken_; }
  /// Waits for all queued work. During a capture it throws a `PauseError` that names `verb`.
  void wait_for_device(Stream current, const std::string& verb);

 private:
  Arena& arena_;
  StreamOrder& order_;
  Reclaimer& reclaimer_;
  bool taken_ = false;  ///< Under the pool's lock.
  std::optional<Stream> stream_;
};

}  // namespace torch_pool
