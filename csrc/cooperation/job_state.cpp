#include "cooperation/job_state.h"

namespace torch_pool {

template <typename Change>
JobStatus JobState::update(const Change& change) {
  const Lock lock(mutex_);
  read_totals();
  change();
  fill_in_status();
  if (folder_) folder_->post(status_);
  return status_;
}

Totals JobState::totals() const { return pool_.totals(); }

std::shared_ptr<StatusFolder> JobState::folder() { return copy_under(mutex_, folder_); }

void JobState::set_folder(std::shared_ptr<StatusFolder> folder) {
  update([&] {
    status_.id = folder->id();
    status_.capacity = pool_.driver().traits().capacity;
    folder_.swap(folder);
  });
}

void JobState::set_terms(bool cooperates, std::int32_t priority) {
  update([&] {
    status_.set(Flag::cooperates, cooperates);
    status_.priority = priority;
    if (!cooperates) demands_ = {};
  });
}

void JobState::set_team(std::uint64_t team) {
  const Lock lock(mutex_);
  status_.team = team;
}

void JobState::read_totals() {
  const Totals before = std::exchange(totals_, totals());
  const Instant earlier = std::exchange(now_, clock_());
  const bool has_allocated = totals_.allocations != before.allocations;
  if (has_allocated || totals_.live != before.live) note_activity(totals_.live > before.live);
  // Only a change of some size can have freed the pages in which bytes were stranded.
  if (totals_.idle > stranded_ + (stranded_ / 8) + kMiB) stranded_ = 0;
  const std::uint32_t uses = watch_.uses();
  if (std::exchange(uses_, uses) != uses || has_allocated) parking_.note_use(now_);
  evicted_ = std::min<Bytes>(evicted_, totals_.demoted);
  if (!status_.has(Flag::cooperates)) return;
  if (!peak_since_turn_) peak_since_turn_ = scopes_.open();
  usage_.note_high(scopes_.read(*peak_since_turn_).peak,
                   status_.phase == Phase::waiting ? Duration::zero() : now_ - earlier);
}

void JobState::note_activity(bool rises) {
  if (!is_rising_) longest_pause_ = std::max(longest_pause_, now_ - status_.active);
  status_.active = now_;
  is_rising_ = rises;
}

JobStatus JobState::refresh() {
  return update([&] { follow_activity(); });
}

void JobState::follow_activity() {
  const Duration quiet = now_ - status_.active;
  if (status_.phase == Phase::resting && usage_.top_of_turn() > allowed_at_rest()) {
    begin_turn();  // With hits alone, or with no neighbour to ask.
    start_running();
  }
  if (status_.phase != Phase::running || reason_) return;
  if (has_finished_request() || quiet >= quiet_that_ends_turn()) end_turn();
}

/// A server may keep a small result, or need no new memory for its work. And it may be asked again
/// as soon as its neighbour has answered, which looks like a loop. `Parking` tells those apart.
bool JobState::has_finished_request() const {
  return demands_.any_waits && usage_.top_of_turn() >= wanted_ &&
         totals_.live <= allowed_at_rest() && parking_.is_quiet(now_) &&
         (began_evicted_ || now_ - status_.active >= 2 * usual_pause_);
}

/// The further a job has come down, the likelier it is that a pause means the end of a step.
Duration JobState::quiet_that_ends_turn() const {
  const Bytes rise = surplus(usage_.top_of_turn(), live_at_rest_);
  const Bytes left = surplus(totals_.live, live_at_rest_);
  if (!demands_.any_waits) return kCooperation.quiet_ends_turn;
  if (is_rising_ || left > rise / kCooperation.on_the_way_down_part) {
    return demands_.is_short_of_time ? kCooperation.quiet_on_the_way_down
                                     : kCooperation.quiet_ends_turn;
  }
  const bool is_down = usage_.is_sure_of_trough()
                           ? usage_.is_near_trough(totals_.live)
                           : left <= rise / kCooperation.all_the_way_down_part;
  const Duration least =
      is_down ? kCooperation.quiet_after_fall : kCooperation.quiet_on_the_way_down;
  return has_had_its_slice()
             ? least
             : std::clamp<Duration>(2 * usual_pause_, least, kCooperation.quiet_ends_turn);
}

void JobState::begin_turn() {
  // A job that is back sooner than a handover takes was only between two steps of a loop.
  const bool loops = releasing_until_ || now_ - std::max(phase_began_, releasing_ended_) <
                                             slice() / kCooperation.handovers_per_slice;
  usual_pause_ =
      loops
          ? std::max<Duration>({longest_pause_, usual_pause_ * 3 / 4, kCooperation.shortest_pause})
          : Duration::zero();
  status_.ticket = phase_began_ = now_;
  began_evicted_ = evicted_ > 0;
  has_nothing_to_move_ = false;
}

void JobState::end_turn() {
  usage_.end_turn(status_.has(Flag::stepwise));
  if (peak_since_turn_) scopes_.close(*peak_since_turn_);
  peak_since_turn_.reset();
  status_.phase = Phase::resting;
  status_.set(Flag::stepwise, false);
  phase_began_ = now_;
  live_at_rest_ = totals_.live;
  granted_ = wanted_ = 0;
  longest_pause_ = {};
}

JobStatus JobState::learn(const std::function<Demands(const JobStatus&)>& demands_on) {
  return update([&] {
    status_.written = now_;
    const Demands before = std::exchange(demands_, demands_on(status_));
    if (demands_.any_waits && !before.any_waits) usage_.start_watching(asked_since_ = now_);
    follow_activity();
  });
}

void JobState::post_last_status() {
  const Lock lock(mutex_);
  status_.written = status_.active = clock_();
  status_.phase = Phase::resting;
  status_.releasable = status_.movable = 0;
  folder_->post(status_);
}

bool JobState::wants_every_request() {
  const Lock lock(mutex_);
  // A job that knows where its steps end runs at full speed until its slice is over.
  const bool is_left_alone = status_.phase == Phase::running && usage_.is_sure_of_trough() &&
                             !has_had_its_slice() &&
                             status_.guess < status_.claim / kCooperation.needs_no_turn_part;
  return status_.phase != Phase::waiting && status_.has(Flag::cooperates) &&
         ((demands_.any_waits && !is_left_alone) || should_bring_back());
}

bool JobState::may_pass(Bytes size, bool is_capturing) {
  const Lock lock(mutex_);
  read_totals();
  note_activity(true);
  parking_.note_use(now_);
  if (demands_.any_waits) usage_.note_request(totals_.live, size, now_);
  if (status_.phase == Phase::waiting || (should_bring_back() && !is_capturing)) return false;
  if (status_.phase == Phase::resting) return totals_.live + size <= allowed_at_rest();
  if (!is_capturing && should_yield()) {
    end_turn();
    return false;
  }
  // What the pool holds already is this turn's to use, however the turn began.
  return totals_.live + size <= std::max(granted_, totals_.live + totals_.idle);
}

bool JobState::should_yield() const {
  const bool is_sure =
      usage_.is_sure_of_trough() && now_ - asked_since_ >= kCooperation.shortest_slice;
  return demands_.turn && has_had_its_slice() &&
         status_.keeps < std::max(status_.held, status_.claim) &&
         usage_.is_near_trough(totals_.live) && (is_sure || demands_.is_urgent || has_outstayed());
}

void JobState::get_in_line(const WaitReason& reason) {
  update([&] {
    is_between_steps_ = status_.phase == Phase::resting;
    if (is_between_steps_) begin_turn();
    if (evicted_ > 0) stay_began_.reset();
    was_blocked_ = false;
    status_.phase = Phase::waiting;
    status_.since = now_;
    reason_ = reason;
    wanted_ = totals_.live + reason.size;
  });
}

void JobState::post_verdict(const Verdict& verdict, Lateness lateness) {
  update([&] {
    was_blocked_ |= verdict.kind == Verdict::Kind::blocked;
    status_.ask = verdict.ask;
    status_.victim = verdict.victim;
    status_.victim_keeps = verdict.victim_keeps;
    status_.set(Flag::overdue, lateness.is_overdue);
    status_.set(Flag::stalled, lateness.is_stalled);
    // The slice begins when the wait is over, unless the job was only held up within its turn.
    if (granted_ == 0) phase_began_ = now_;
    usage_.start_watching(now_);  // The time in line says nothing about its steps.
  });
}

void JobState::go_stepwise() {
  update([&] { status_.set(Flag::stepwise, true); });
}

bool JobState::admit(Bytes room) {
  const auto change = [&] {
    if (!reason_ || surplus(claim(), totals_.held) > room) return;
    granted_ = std::max(wanted_, claims_peak() ? usage_.peak() : 0);
    start_running();
  };
  return update(change).phase == Phase::running;
}

void JobState::start_running() {
  if (std::exchange(was_blocked_, false) || !stay_began_) stay_began_ = now_;
  status_.phase = Phase::running;
  status_.ask = Ask::nothing;
  status_.victim = {};
  status_.set(Flag::overdue, false);
  status_.set(Flag::stalled, false);
}

void JobState::leave_line() {
  update([&] {
    if (status_.phase == Phase::waiting) {
      granted_ = wanted_ = 0;
      start_running();
    }
    is_rising_ = reason_ && reason_->size > 0;
    const bool opens_scope = reason_ && reason_->opens_scope;
    reason_.reset();
    refused_until_ = {};
    has_nothing_to_move_ = false;
    status_.active = now_;
    if (!opens_scope) parking_.note_use(now_);
    next_try_ = now_ + kCooperation.between_tries_to_bring_back;
  });
}

void JobState::enter_scope() {
  update([&] { count_scope(); });
}

bool JobState::enter_scope_unless_parked() {
  bool enters = false;
  update([&] {
    enters = !parked();
    if (enters) count_scope();
  });
  return enters;
}

void JobState::count_scope() {
  parking_.enter_scope();
  status_.active = now_;
}

void JobState::leave_scope() {
  update([&] {
    if (!parking_.leave_scope(now_)) return;
    status_.active = now_;
    has_nothing_to_move_ = false;
    if (status_.phase == Phase::running && !reason_) end_turn();
  });
}

bool JobState::is_in_scope() { return copy_under(mutex_, parking_).is_in_scope(); }

bool JobState::is_parked() {
  const Lock lock(mutex_);
  read_totals();
  return parked();
}

void JobState::begin_releasing(Bytes live) {
  const Duration time =
      kCooperation.time_to_release + (kCooperation.time_to_evict_gib * (live / kGiB));
  update([&] { releasing_until_ = now_ + time; });
}

void JobState::end_releasing() {
  update([&] {
    releasing_until_.reset();
    releasing_ended_ = now_;
  });
}

void JobState::note_released(Instant began) {
  const Bytes measured = pool_.survey().stranded_bytes.current;
  update([&] {
    status_.released = began;
    // If the job went on meanwhile, what is idle now may have been freed too late to go.
    const bool stood_still = status_.active <= began && !totals_.is_capturing;
    stranded_ = stood_still ? totals_.idle : std::min(totals_.idle, measured);
  });
}

void JobState::note_trimmed(Instant began, Bytes size) {
  update([&] {
    status_.trim_began = began;
    status_.trimmed = size;
  });
}

void JobState::note_device_busy() {
  update([&] {
    if (!parking_.is_between_scopes()) parking_.note_use(now_);
  });
}

void JobState::refuse_eviction() {
  update([&] {
    refused_until_ =
        now_ + (reason_ ? kCooperation.after_refusal_in_line : kCooperation.after_refusal);
  });
}

void JobState::note_evicted(Bytes moved, Bytes wanted) {
  update([&] {
    evicted_ += moved;
    if (!reason_) parking_.note_evicted(now_);
    has_nothing_to_move_ = moved < wanted / 2;
    next_try_ = {};
  });
}

Bytes JobState::to_bring_back() {
  const Lock lock(mutex_);
  read_totals();
  return evicted_;
}

bool JobState::should_wait_for_memory() {
  const Lock lock(mutex_);
  return evicted_ > 0 && (status_.phase == Phase::waiting || clock_() >= next_try_);
}

void JobState::forget_eviction() {
  update([&] { evicted_ = 0; });
}

bool JobState::parked() const {
  if (status_.phase == Phase::running || parking_.is_in_scope()) return false;
  return parking_.is_between_scopes() ||
         (status_.phase == Phase::resting && (parking_.is_quiet(now_) || has_outstayed()));
}

Seconds JobState::stay() const {
  return std::min<Seconds>(kCooperation.slices_per_stay * slice(), kCooperation.longest_stay);
}

bool JobState::has_had_its_stay() const { return stay_began_ && now_ - *stay_began_ >= stay(); }

/// A job may work for ever with no pause and no steps that its memory shows, as by replaying
/// graphs. It must make way all the same.
bool JobState::has_outstayed() const {
  return demands_.any_waits && now_ - std::max(asked_since_, phase_began_) >= stay();
}

/// Jobs that can go on by turns in the room that they have should not copy it for every turn. And
/// other ranks may be using a rank's memory while it waits.
bool JobState::may_move_in_line() const {
  return status_.phase == Phase::waiting && reason_ && !reason_->is_capturing &&
         status_.team == 0 && (!is_between_steps_ || was_blocked_ || has_had_its_stay());
}

Bytes JobState::allowed_at_rest() const {
  return live_at_rest_ + (usage_.peak() / kCooperation.needs_no_turn_part);
}

std::chrono::duration<double> JobState::slice() const {
  const double size = static_cast<double>(usage_.peak()) / static_cast<double>(kGiB);
  return kCooperation.shortest_slice + (kCooperation.slice_per_gib * size);
}

bool JobState::claims_peak() const {
  return reason_ && !status_.has(Flag::stepwise) && (reason_->size > 0 || evicted_ > 0);
}

Bytes JobState::claim() const {
  Bytes more = surplus(granted_, totals_.live);
  Bytes usable = totals_.idle;
  if (reason_) {
    more = std::max(reason_->size, claims_peak() ? surplus(usage_.peak(), totals_.live) : 0);
    if (reason_->is_new_memory) usable = std::min(usable, more - reason_->size);
  }
  return std::min(totals_.limit, surplus(totals_.held + evicted_ + more, usable));
}

Bytes JobState::kept_between_steps() const {
  if (has_had_its_stay() && can_move() && status_.team == 0 && !parking_.is_in_scope())
    return totals_.reserved;
  const Bytes low = std::min(usage_.trough(), totals_.live);
  if (surplus(usage_.peak(), low) <= usage_.peak() / kCooperation.worthwhile_fall_part)
    return std::max(status_.held, status_.claim);
  return std::max(totals_.reserved, surplus(totals_.held, totals_.idle + totals_.live - low));
}

void JobState::fill_in_status() {
  const Bytes unreserved = surplus(totals_.held, totals_.reserved);
  const bool is_stuck = releasing_until_ && now_ > *releasing_until_;
  status_.written = now_;
  status_.held = totals_.held;
  status_.live = totals_.live;
  status_.idle = totals_.idle;
  status_.reserved = totals_.reserved;
  status_.on_host = totals_.on_host;
  status_.claim = status_.phase == Phase::resting ? 0 : claim();
  status_.waited_for = status_.phase == Phase::waiting ? surplus(status_.claim, totals_.held) : 0;
  const Bytes unclaimed = status_.has(Flag::stepwise) && !has_had_its_slice()
                              ? surplus(usage_.peak(), totals_.live)
                              : 0;
  status_.guess = status_.phase == Phase::resting ? 0 : usage_.guess(wanted_) + unclaimed;
  status_.keeps = kept_between_steps();
  status_.releasable = is_stuck || totals_.is_capturing
                           ? 0
                           : round_down(std::min(surplus(totals_.idle, stranded_), unreserved),
                                        pool_.driver().traits().granularity);
  const bool may_move = (parked() || may_move_in_line()) && can_move() && !totals_.is_capturing;
  status_.movable = may_move && !is_stuck ? unreserved - status_.releasable : 0;
  status_.uses_scopes = parking_.uses_scopes() ? 1 : 0;
  status_.set(Flag::parked, parked());
  status_.set(Flag::in_turn_scope, parking_.is_in_scope());
  status_.set(Flag::releasing, releasing_until_ && !is_stuck);
  status_.set(Flag::evicted, evicted_ > 0);
}

}  // namespace torch_pool
