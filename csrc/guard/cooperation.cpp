#include "guard/cooperation.h"

#include "base/on_exit.h"

namespace torch_pool {
namespace {

using namespace std::chrono_literals;

/// How often a job writes its card, and how often while a neighbour is waiting.
constexpr auto kBeat = 250ms;
constexpr auto kBeatWhileAsked = 3ms;

/// How often a request is tried again after the neighbours seemed to have left room for it.
constexpr int kMostFailures = 6;

Neighbour::Answer answer_of(const Card& job, bool asks) {
  using Answer = Neighbour::Answer;
  const Instant now = Instant::clock::now();
  if (!job.has(Flag::cooperates)) return Answer::does_not_cooperate;
  if (!asks) return Answer::cooperation_is_off;
  if (!job.answers(now)) return Answer::silent;
  return job.lendable == 0 || now - job.lent < 3s ? Answer::gave_all : Answer::too_little;
}

}  // namespace

class Cooperation::Place {
 public:
  explicit Place(Cooperation& owner) : owner_(owner), lock_(owner.line_, std::defer_lock) {}
  Place(const Place&) = delete;
  Place& operator=(const Place&) = delete;
  ~Place() {
    if (lock_) is_taken_by_this_thread = false;
  }

  /// The thread before it may wait a long time, and need the GIL meanwhile.
  void take() {
    while (!lock_.try_lock()) owner_.host_.pause(1ms);
    is_taken_by_this_thread = true;
    owner_.pool_.divert_hits(false);  // The other threads may be about to free what is missing.
  }

  /// A signal handler or a finalizer may allocate while its thread waits.
  static inline thread_local bool is_taken_by_this_thread = false;

 private:
  Cooperation& owner_;
  std::unique_lock<std::mutex> lock_;
};

void Cooperation::follow_settings() {
  static std::atomic<bool> has_warned{false};
  if (!is_used_ || getpid() != process_ || pool_.driver().uuid().empty()) return;
  if (pool_.settings().cooperate) standing_.set_team(host_.team());
  try {
    const std::scoped_lock lock(mutex_);
    if (!has_ended_) sit_down();
  } catch (const Error& error) {
    if (!pool_.settings().cooperate || has_warned.exchange(true)) return;
    host_.warn(std::string("torch_pool cannot cooperate with other jobs (") + error.what() +
               "), so this one runs alone.");
  }
}

void Cooperation::sit_down() {
  if (!standing_.board()) standing_.set_board(std::make_shared<Board>(pool_.driver().uuid()));
  const Settings settings = pool_.settings();
  const std::shared_ptr<Board> board = standing_.board();
  standing_.set_terms(settings.cooperate, settings.priority);
  cooperates_ = settings.cooperate;
  if (read_cards(*board)) {
    for (const Card& job : board->read().present) board->ring(job.id);
  }
  board->ring(board->id());
  listener_.wake();
}

void Cooperation::shut_down() {
  if (getpid() != process_) return;
  const std::scoped_lock lock(mutex_);
  if (std::exchange(has_ended_, true) || !standing_.board()) return;
  // Exiting takes a while. A rank's device may never fall idle, if another rank has failed.
  if (is_asked_ && standing_.look().team == 0)
    pool_.driver().attempt([&] { pool_.release_idle(); });
  is_stopping_ = true;
  standing_.board()->ring(standing_.board()->id());
  listener_.stop();
  lender_.stop();
  pool_.divert_hits(false);
  // The memory comes free only when the process has ended. Until then, the card tells the
  // neighbours that it is worth waiting for.
  if (cooperates_.exchange(false) && has_neighbours_) {
    standing_.say_goodbye();
  } else {
    standing_.board()->leave();
  }
}

std::optional<Seconds> Cooperation::listen() {
  if (is_stopping_) return std::nullopt;
  const std::shared_ptr<Board> board = standing_.board();
  const auto ring = board->doorbell().listen(is_asked_ ? kBeatWhileAsked : kBeat);
  if (ring == Doorbell::Ring::trim && cooperates_) lender_.trim();
  read_cards(*board);
  try {
    if (!board->is_intact()) standing_.set_board(std::make_shared<Board>(pool_.driver().uuid()));
  } catch (const Error&) {
    return kBeat;  // The job is alone until the folder can be used again.
  }
  return Seconds::zero();
}

/// Acts on what the neighbours ask. True if any of them cooperates.
bool Cooperation::read_cards(const Board& board) {
  const Neighbours others = cooperates_ ? board.read() : Neighbours{};
  const auto cooperates = [](const Card& job) { return job.has(Flag::cooperates); };
  const bool any = std::ranges::any_of(others.present, cooperates) ||
                   std::ranges::any_of(others.gone, cooperates);
  const auto demands = [&](const Card& self) {
    return demands_on(self, others.present, self.written);
  };
  const Card self = standing_.hear(demands);
  has_neighbours_ = any || self.has(Flag::evicted);
  is_asked_ = demands(self).any_waits;
  pool_.divert_hits(standing_.wants_every_request());
  lender_.hear(self, demands(self));
  return any;
}

bool Cooperation::is_active() const {
  return cooperates_ && !Place::is_taken_by_this_thread && getpid() == process_;
}

void Cooperation::await_turn(const Need& need) {
  if (!is_used_ && !is_used_.exchange(true)) follow_settings();
  if (!has_neighbours_ || !is_active() || need.purpose == Purpose::reserve) return;
  const bool is_capturing = need.is_capturing || pool_.is_capturing();
  if (standing_.may_pass(need.size, is_capturing) || need.size > standing_.books().limit) return;
  Place place(*this);
  place.take();
  TurnWait wait(parts(), lessons_, {.size = need.size, .is_capturing = is_capturing}, need.caller,
                Seconds(pool_.settings().oom_timeout));
  std::ignore = wait.run();  // If there is no room, the pool's own remedies may still find some.
}

Help Cooperation::ask_neighbours(const Need& need) {
  if (!is_active() || need.failures > kMostFailures || !read_cards(*standing_.board()))
    return Help::none;
  const Account account = pool_.account();
  if (account.limit <= account.held + account.device_free) return Help::none;
  Wish wish{need.size, need.purpose == Purpose::reserve, false,
            need.is_capturing || pool_.is_capturing()};
  // The request has failed with room that looked enough. So the idle bytes are stranded in partly
  // used pages, and each further failure asks for more.
  if (need.failures > 1 && need.purpose != Purpose::reserve) {
    if (!wish.is_capturing) pool_.release_idle(need.caller);
    const Books books = standing_.books();
    const Bytes reserved_and_idle = surplus(books.reserved, books.held - books.idle);
    wish.size = surplus(need.size, reserved_and_idle) + (kMiB << (2 * need.failures - 3));
    wish.is_new_memory = true;
  }
  const Settings settings = pool_.settings();
  Place place(*this);
  place.take();
  // A reservation has a timeout of its own.
  TurnWait wait(parts(), lessons_, wish, need.caller,
                Seconds(need.purpose == Purpose::reserve ? 0 : settings.oom_timeout));
  if (wait.run()) return Help::room;
  wait.make_last_call(settings.spill || settings.offload);
  return Help::all_there_is;
}

std::vector<Neighbour> Cooperation::list_neighbours() {
  std::vector<Neighbour> found;
  const std::shared_ptr<Board> board = getpid() == process_ ? standing_.board() : nullptr;
  if (!board) return found;
  for (const Card& job : board->read().present) {
    if (job.held == 0) continue;
    found.push_back(
        {job.process, job.short_command(), job.held, job.reserved, answer_of(job, cooperates_)});
  }
  std::ranges::sort(found, std::greater{}, &Neighbour::held);
  return found;
}

void Cooperation::enter_block(const Caller& caller, bool waits) {
  if (getpid() != process_) return;
  {
    // The block opens before the job leaves the line, so that nobody can take the room in between.
    Place place(*this);
    std::optional<TurnWait> wait;
    const OnExit enter([&] { lender_.enter_block(); });
    if (!waits || !has_neighbours_ || Place::is_taken_by_this_thread || standing_.is_in_block())
      return;
    place.take();
    if (standing_.is_in_block()) return;
    wait.emplace(parts(), lessons_, Wish{.opens_block = true}, caller,
                 Seconds(pool_.settings().oom_timeout));
    if (!wait->run()) {
      wait->make_last_call(true);
      lender_.bring_back(caller);
    }
  }
  if (standing_.to_bring_back() > 0) {
    host_.warn(
        "torch_pool.turn() could not bring all of this job's tensors back to the GPU. They"
        " still work, but those left in host memory are slow.");
  }
}

void Cooperation::leave_block() {
  if (getpid() == process_) standing_.leave_block();
}

}  // namespace torch_pool
