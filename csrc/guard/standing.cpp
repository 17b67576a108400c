#include "guard/standing.h"

namespace torch_pool {
namespace {

using namespace std::chrono_literals;

/// A job that neither allocates nor frees for this long loses its turn.
constexpr Duration kQuietEndsTurn = 2s;
/// One that has come down from its peak loses it this soon, if a neighbour is waiting.
constexpr Duration kQuietAfterFall = 5ms;
constexpr Duration kQuietOnTheWayDown = 250ms;
/// One that loops keeps it through twice its usual pause, which is taken to be at least this.
constexpr Duration kShortestPause = 10ms;

/// A turn lasts this long at least. That is ten times as long as a handover.
constexpr std::chrono::duration<double> kShortestSlice = 250ms;
constexpr std::chrono::duration<double> kSlicePerGiB = 120ms;

/// Releasing waits for the device. After this long, the neighbours should not count on it.
constexpr Duration kSlowToGive = 2s;
constexpr Duration kBetweenTriesToBringBack = 5s;

}  // namespace

template <typename Change>
Card Standing::update(const Change& change) {
  const Lock lock(mutex_);
  read_books();
  change();
  fill_in_card();
  if (board_) board_->post(card_);
  return card_;
}

Books Standing::books() const { return pool_.books(); }

std::shared_ptr<Board> Standing::board() { return copy_under(mutex_, board_); }

void Standing::set_board(std::shared_ptr<Board> board) {
  update([&] {
    card_.id = board->id();
    card_.capacity = pool_.driver().traits().capacity;
    board_.swap(board);
  });
}

void Standing::set_terms(bool cooperates, std::int32_t priority) {
  update([&] {
    card_.set(Flag::cooperates, cooperates);
    card_.priority = priority;
    if (!cooperates) demands_ = {};
  });
}

void Standing::set_team(std::uint64_t team) {
  const Lock lock(mutex_);
  card_.team = team;
}

void Standing::read_books() {
  const Books before = std::exchange(books_, books());
  const Instant earlier = std::exchange(now_, Instant::clock::now());
  const bool has_allocated = books_.allocations != before.allocations;
  if (has_allocated || books_.live != before.live) note_activity(books_.live > before.live);
  // Only a change of some size can have freed the pages in which bytes were stranded.
  if (books_.idle > stranded_ + (stranded_ / 8) + kMiB) stranded_ = 0;
  if (has_allocated && has_used_blocks_ && blocks_ == 0) strays_ = true;
  evicted_ = std::min(evicted_, books_.demoted);
  if (!card_.has(Flag::cooperates)) return;
  if (!scope_) scope_ = scopes_.open();
  habits_.note_high(scopes_.read(*scope_).peak,
                    card_.phase == Phase::waiting ? Duration::zero() : now_ - earlier);
}

void Standing::note_activity(bool rises) {
  if (!is_rising_) longest_pause_ = std::max(longest_pause_, now_ - card_.active);
  card_.active = now_;
  is_rising_ = rises;
}

Card Standing::look() {
  return update([&] { follow_activity(); });
}

void Standing::follow_activity() {
  const Duration quiet = now_ - card_.active;
  if (quiet >= kQuietEndsTurn) strays_ = false;
  if (card_.phase == Phase::resting && habits_.top_of_turn() > allowed_at_rest()) {
    begin_turn();  // With hits alone, or with no neighbour to ask.
    card_.phase = Phase::running;
  }
  if (card_.phase != Phase::running || wish_) return;
  if (quiet >= quiet_that_ends_turn()) end_turn();
}

/// The further a job has come down, the likelier it is that a pause means the end of a step.
Duration Standing::quiet_that_ends_turn() const {
  const Bytes rise = surplus(habits_.top_of_turn(), live_at_rest_);
  const Bytes left = surplus(books_.live, live_at_rest_);
  if (!demands_.any_waits || is_rising_ || left > rise / 3) return kQuietEndsTurn;
  const bool is_down =
      habits_.is_sure_of_trough() ? habits_.is_near_trough(books_.live) : left <= rise / 8;
  const Duration least = is_down ? kQuietAfterFall : kQuietOnTheWayDown;
  return has_had_its_slice() ? least : std::clamp(2 * usual_pause_, least, kQuietEndsTurn);
}

void Standing::begin_turn() {
  // A job that is back sooner than a handover takes was only between two steps of a loop.
  const bool loops = giving_since_ || now_ - std::max(phase_began_, giving_ended_) < slice() / 10;
  usual_pause_ = loops ? std::max({longest_pause_, usual_pause_ * 3 / 4, kShortestPause}) : 0s;
  card_.ticket = phase_began_ = now_;
  has_nothing_to_move_ = false;
}

void Standing::end_turn() {
  habits_.end_turn(card_.has(Flag::modest));
  if (scope_) scopes_.close(*scope_);
  scope_.reset();
  card_.phase = Phase::resting;
  card_.set(Flag::modest, false);
  phase_began_ = now_;
  live_at_rest_ = books_.live;
  granted_ = wanted_ = 0;
  longest_pause_ = {};
}

Card Standing::hear(const std::function<Demands(const Card&)>& demands_on) {
  return update([&] {
    card_.written = now_;
    const Demands before = std::exchange(demands_, demands_on(card_));
    if (demands_.any_waits && !before.any_waits) habits_.start_watching(asked_since_ = now_);
    follow_activity();
  });
}

void Standing::say_goodbye() {
  const Lock lock(mutex_);
  card_.written = card_.active = Instant::clock::now();
  card_.phase = Phase::resting;
  card_.lendable = card_.movable = 0;
  board_->post(card_);
}

bool Standing::wants_every_request() {
  const Lock lock(mutex_);
  // A job that knows where its steps end runs at full speed until its slice is over.
  const bool is_left_alone = card_.phase == Phase::running && habits_.is_sure_of_trough() &&
                             !has_had_its_slice() && card_.guess < card_.claim / 64;
  return card_.phase != Phase::waiting && card_.has(Flag::cooperates) &&
         ((demands_.any_waits && !is_left_alone) || should_bring_back());
}

bool Standing::may_pass(Bytes size, bool is_capturing) {
  const Lock lock(mutex_);
  read_books();
  note_activity(true);
  if (demands_.any_waits) habits_.note_request(books_.live, size, now_);
  if (card_.phase == Phase::waiting || (should_bring_back() && !is_capturing)) return false;
  if (card_.phase == Phase::resting) return books_.live + size <= allowed_at_rest();
  if (!is_capturing && should_yield()) {
    end_turn();
    has_yielded_ = true;
    return false;
  }
  // What the pool holds already is this turn's to use, however the turn began.
  return books_.live + size <= std::max(granted_, books_.live + books_.idle);
}

bool Standing::should_yield() const {
  const bool is_sure = habits_.is_sure_of_trough() && now_ - asked_since_ >= kShortestSlice;
  return demands_.turn && has_had_its_slice() && card_.keeps < std::max(card_.held, card_.claim) &&
         habits_.is_near_trough(books_.live) && (is_sure || demands_.is_urgent);
}

void Standing::get_in_line(const Wish& wish) {
  update([&] {
    if (card_.phase == Phase::resting) begin_turn();
    card_.phase = Phase::waiting;
    card_.since = now_;
    wish_ = wish;
    wanted_ = books_.live + wish.size;
    // A job that is between steps has finished a step in this much room. It should not make way for
    // one that cannot.
    may_move_in_line_ = !has_yielded_ && !wish.is_capturing;
  });
}

void Standing::plead(const Verdict& verdict, Hardship hardship) {
  update([&] {
    card_.plea = verdict.plea;
    card_.victim = verdict.victim;
    card_.victim_keeps = verdict.victim_keeps;
    card_.set(Flag::overdue, hardship.is_overdue);
    card_.set(Flag::stalled, hardship.is_stalled);
    // The slice begins when the wait is over, unless the job was only held up within its turn.
    if (granted_ == 0) phase_began_ = now_;
    habits_.start_watching(now_);  // The time in line says nothing about its steps.
  });
}

void Standing::be_modest() {
  update([&] { card_.set(Flag::modest, true); });
}

void Standing::stay_put() {
  update([&] { may_move_in_line_ = false; });
}

bool Standing::admit(Bytes room) {
  const auto change = [&] {
    if (!wish_ || surplus(claim(), books_.held) > room) return;
    const bool claims_peak = !card_.has(Flag::modest) && (wish_->size > 0 || wanted_back() > 0);
    granted_ = std::max(wanted_, claims_peak ? habits_.peak() : 0);
    start_running();
  };
  return update(change).phase == Phase::running;
}

void Standing::start_running() {
  has_yielded_ = false;
  card_.phase = Phase::running;
  card_.plea = Plea::nothing;
  card_.victim = {};
  card_.set(Flag::overdue, false);
  card_.set(Flag::stalled, false);
}

void Standing::leave_line() {
  update([&] {
    if (card_.phase == Phase::waiting) {
      granted_ = wanted_ = 0;
      start_running();
    }
    is_rising_ = wish_ && wish_->size > 0;
    wish_.reset();
    has_nothing_to_move_ = false;
    card_.active = now_;
    next_try_ = now_ + kBetweenTriesToBringBack;
  });
}

void Standing::enter_block() {
  update([&] { count_block(); });
}

bool Standing::enter_block_unless_between_blocks() {
  bool enters = false;
  update([&] {
    enters = blocks_ > 0 || !has_used_blocks_;
    if (enters) count_block();
  });
  return enters;
}

void Standing::count_block() {
  ++blocks_;
  has_used_blocks_ = true;
  card_.active = now_;
}

void Standing::leave_block() {
  update([&] {
    if (blocks_ == 0) return;
    if (--blocks_ > 0) return;
    card_.active = now_;
    has_nothing_to_move_ = false;
    if (card_.phase == Phase::running && !wish_) end_turn();
  });
}

bool Standing::is_in_block() { return copy_under(mutex_, blocks_) > 0; }

bool Standing::is_parked() {
  const Lock lock(mutex_);
  read_books();
  return parked();
}

void Standing::begin_giving() {
  update([&] { giving_since_ = now_; });
}

void Standing::end_giving() {
  update([&] {
    giving_since_.reset();
    giving_ended_ = now_;
  });
}

void Standing::note_lent(Instant began) {
  const Bytes measured = pool_.survey().stranded_bytes.current;
  update([&] {
    card_.lent = began;
    // If the job went on meanwhile, what is idle now may have been freed too late to go.
    const bool stood_still = card_.active <= began && !books_.is_capturing;
    stranded_ = stood_still ? books_.idle : std::min(books_.idle, measured);
  });
}

void Standing::note_trimmed(Instant began, Bytes size) {
  update([&] {
    card_.trim_began = began;
    card_.trimmed = size;
  });
}

void Standing::note_evicted(Bytes moved, Bytes wanted) {
  update([&] {
    evicted_ += moved;
    has_nothing_to_move_ = moved < wanted / 2;
    next_try_ = {};
  });
}

Bytes Standing::to_bring_back() {
  const Lock lock(mutex_);
  read_books();
  return wanted_back();
}

/// Outside its `turn()` blocks, a program leaves its memory where it is.
Bytes Standing::wanted_back() const {
  return !has_used_blocks_ || blocks_ > 0 || (wish_ && wish_->opens_block) ? evicted_ : 0;
}

/// Small things, such as a loss that is logged, need no turn.
Bytes Standing::allowed_at_rest() const { return live_at_rest_ + (habits_.peak() / 64); }

std::chrono::duration<double> Standing::slice() const {
  const double size = static_cast<double>(habits_.peak()) / static_cast<double>(kGiB);
  return kShortestSlice + (kSlicePerGiB * size);
}

Bytes Standing::claim() const {
  Bytes more = surplus(granted_, books_.live);
  Bytes usable = books_.idle;
  if (wish_) {
    const bool claims_peak = !card_.has(Flag::modest) && (wish_->size > 0 || wanted_back() > 0);
    more = std::max(wish_->size, claims_peak ? surplus(habits_.peak(), books_.live) : 0);
    if (wish_->is_new_memory) usable = std::min(usable, more - wish_->size);
  }
  return std::min(books_.limit, surplus(books_.held + wanted_back() + more, usable));
}

/// Ending a turn is worth while only for a job that comes well down from its peak.
Bytes Standing::kept_between_steps() const {
  const Bytes low = std::min(habits_.trough(), books_.live);
  if (surplus(habits_.peak(), low) <= habits_.peak() / 16) return std::max(card_.held, card_.claim);
  return std::max(books_.reserved, surplus(books_.held, books_.idle + books_.live - low));
}

void Standing::fill_in_card() {
  const Bytes unreserved = surplus(books_.held, books_.reserved);
  const bool is_stuck = giving_since_ && now_ - *giving_since_ > kSlowToGive;
  const bool is_running = card_.phase == Phase::running;
  card_.written = now_;
  card_.held = books_.held;
  card_.live = books_.live;
  card_.idle = books_.idle;
  card_.reserved = books_.reserved;
  card_.on_host = books_.on_host;
  card_.claim = card_.phase == Phase::resting ? 0 : claim();
  card_.waited_for = card_.phase == Phase::waiting ? surplus(card_.claim, books_.held) : 0;
  const Bytes unclaimed =
      card_.has(Flag::modest) && !has_had_its_slice() ? surplus(habits_.peak(), books_.live) : 0;
  card_.guess = card_.phase == Phase::resting ? 0 : habits_.guess(wanted_) + unclaimed;
  card_.keeps = kept_between_steps();
  card_.lendable = is_stuck || books_.is_capturing
                       ? 0
                       : round_down(std::min(surplus(books_.idle, stranded_), unreserved),
                                    pool_.driver().traits().granularity);
  // Other ranks may be using a rank's memory while it waits.
  const bool may_move =
      !is_running && (parked() || (wish_ && may_move_in_line_ && card_.team == 0));
  card_.movable = may_move && !has_nothing_to_move_ ? unreserved - card_.lendable : 0;
  card_.set(Flag::parked, parked());
  card_.set(Flag::in_turn_block, blocks_ > 0);
  card_.set(Flag::giving, giving_since_ && !is_stuck);
  card_.set(Flag::evicted, evicted_ > 0);
}

}  // namespace torch_pool
