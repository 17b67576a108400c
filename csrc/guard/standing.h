#pragma once

#include <memory>
#include <mutex>

#include "guard/scopes.h"
#include "neighbours/habits.h"
#include "neighbours/rules.h"
#include "pool/books.h"

namespace torch_pool {

/// What a thread gets in line for.
struct Wish {
  Bytes size = 0;
  bool is_new_memory = false;  ///< The pool's own idle memory cannot serve it.
  bool opens_block = false;    ///< It is about to enter `torch_pool.turn()`.
  bool is_capturing = false;
};

/// How bad a wait has become. `Flag` explains the two.
struct Hardship {
  bool is_overdue = false;
  bool is_stalled = false;
};

/// Where this job stands among its neighbours on one GPU, and the card that says so. It never waits
/// for them, and makes no call that waits for the device. Safe from any thread.
class Standing {
 public:
  Standing(Pool& pool, Scopes& scopes) : pool_(pool), scopes_(scopes) {}

  [[nodiscard]] Books books() const;
  /// Null until there is one.
  [[nodiscard]] std::shared_ptr<Board> board();
  void set_board(std::shared_ptr<Board> board);
  void set_terms(bool cooperates, std::int32_t priority);
  void set_team(std::uint64_t team);

  /// Brings the card up to date, and posts it. A job that has gone quiet loses its turn here.
  Card look();
  /// The same, after learning what the neighbours ask of a job with its card.
  Card hear(const std::function<Demands(const Card&)>& demands_on);
  /// Posts a last card, which offers nothing.
  void say_goodbye();
  /// Whether every request should come to `may_pass`, and not only the misses.
  [[nodiscard]] bool wants_every_request();
  /// False if the request must get in line. It ends the turn if that is wanted, and it is time.
  [[nodiscard]] bool may_pass(Bytes size, bool is_capturing);

  // Waiting. Only one thread at a time may be in line.

  void get_in_line(const Wish& wish);
  void plead(const Verdict& verdict, Hardship hardship);
  /// For the rest of this turn, it claims one request at a time.
  void be_modest();
  /// For the rest of this wait, it offers no live memory.
  void stay_put();
  /// Starts the turn. False if the job has come to lack more than the `room` that was found for it.
  [[nodiscard]] bool admit(Bytes room);
  void leave_line();

  // `torch_pool.turn()`

  void enter_block();
  /// Between two blocks, live memory may be leaving in the background. It then returns false.
  [[nodiscard]] bool enter_block_unless_between_blocks();
  void leave_block();
  [[nodiscard]] bool is_in_block();
  /// Whether the program has promised not to touch its memory just now.
  [[nodiscard]] bool is_parked();

  // Giving

  void begin_giving();
  void end_giving();
  void note_lent(Instant began);
  void note_trimmed(Instant began, Bytes size);
  void note_evicted(Bytes moved, Bytes wanted);
  /// The live bytes that went to the host for a neighbour, and that the job now wants back.
  [[nodiscard]] Bytes to_bring_back();

 private:
  using Lock = std::scoped_lock<std::mutex>;

  /// Runs `change` between reading the pool's books and posting the card.
  template <typename Change>
  Card update(const Change& change);
  void read_books();
  void note_activity(bool rises);
  void follow_activity();
  void count_block();
  void begin_turn();
  void start_running();
  void end_turn();
  void fill_in_card();
  [[nodiscard]] Bytes claim() const;
  [[nodiscard]] Bytes kept_between_steps() const;
  [[nodiscard]] Bytes wanted_back() const;
  [[nodiscard]] Bytes allowed_at_rest() const;
  [[nodiscard]] std::chrono::duration<double> slice() const;
  [[nodiscard]] bool has_had_its_slice() const { return now_ - phase_began_ >= slice(); }
  [[nodiscard]] bool should_yield() const;
  [[nodiscard]] Duration quiet_that_ends_turn() const;
  [[nodiscard]] bool should_bring_back() const { return wanted_back() > 0 && now_ >= next_try_; }
  [[nodiscard]] bool parked() const { return has_used_blocks_ && blocks_ == 0 && !strays_; }

  Pool& pool_;
  Scopes& scopes_;
  std::mutex mutex_;  ///< For all below. It is taken before the pool's lock.
  std::shared_ptr<Board> board_;
  Card card_ = card_of_this_process();
  Demands demands_;
  Instant asked_since_{};  ///< Since when a neighbour has been waiting.
  Habits habits_;

  Instant now_{};
  Books books_;
  std::optional<Scopes::Id> scope_;  ///< Follows the peak since the last turn ended.
  bool is_rising_ = false;           ///< The latest change of the bytes live was upwards.

  Instant phase_began_{};
  Bytes live_at_rest_ = 0;
  Bytes granted_ = 0;         ///< The bytes live that this turn has room for.
  Bytes wanted_ = 0;          ///< The bytes live after the latest request that got in line.
  Duration longest_pause_{};  ///< After a fall, since the last turn ended.
  Duration usual_pause_{};    ///< Between two steps of its loop. Zero if it does not loop.
  bool has_yielded_ = false;
  std::optional<Wish> wish_;  ///< While it is in line.
  bool may_move_in_line_ = false;

  int blocks_ = 0;  ///< The `turn()` blocks that are open.
  bool has_used_blocks_ = false;
  bool strays_ = false;  ///< It has lately allocated outside them.

  std::optional<Instant> giving_since_;
  Instant giving_ended_{};
  Bytes stranded_ = 0;  ///< Idle, but it did not go when the job last lent.
  Bytes evicted_ = 0;
  bool has_nothing_to_move_ = false;
  Instant next_try_{};  ///< To bring evicted memory back.
};

}  // namespace torch_pool
