#pragma once

#include <deque>

#include "offload/scheduler.h"

namespace torch_pool {

/// Decides which fixed tensors are on the host, and swaps their pages. Not thread-safe.
///
/// The cheapest go first: those that would cross the bus least often in a step. Among equals they
/// are spread evenly, so that the copies of one overlap the work on others.
class DemotionPlan {
 public:
  DemotionPlan(Pool& pool, const Runtime& runtime, const Forecast& forecast, Inventory& inventory,
               Scheduler& scheduler, Meter& meter, const Means& means)
      : pool_(pool),
        runtime_(runtime),
        forecast_(forecast),
        inventory_(inventory),
        scheduler_(scheduler),
        meter_(meter),
        means_(means) {}

  void start(Gate& gate);
  void forget_relapses() { remembered_ = 1; }
  /// Call at each event, with the need after it.
  void sample(Bytes need);
  void note_free(const Tracked& tensor);
  /// Plans the next step from the latest ones. True if those fitted.
  bool close_step(const OffloadReport& report, const Caller& caller);

  // These return the bytes that they moved.

  /// A request has failed, and lacks `size` bytes.
  Bytes demote_for_request(Bytes size, const Caller& caller);
  /// It takes even blocks that are too small to be tracked.
  Bytes demote_for_budget(Bytes size, const Caller& caller);
  /// Runs `swap` while nothing can touch the job's memory, unless that cannot be made sure of.
  Bytes swap_pages(const std::function<Bytes()>& swap);
  /// Finds out which tensors are in host pages now.
  void look_again();

 private:
  struct Step {
    Bytes need = 0;   ///< At its peak.
    Bytes floor = 0;  ///< The need, less what could have been away.
    Bytes freed = 0;  ///< For good, so that no later peak will have it.
  };
  /// Since the gate went up.
  struct Learned {
    Step step{};
    Forecast::Tick step_began = 0, step_before_began = 0;
    std::size_t steps = 0;
    /// What each of the latest steps wanted in host pages, the newest first. Empty if it fitted.
    std::deque<std::optional<Bytes>> targets{};
    /// How often the movable tensors that leave have to leave again.
    double passes_per_event = 0, last_passes = 1;
    double regret = 0;  ///< The bytes that crossed the bus because others are on the device.
    std::optional<std::size_t> returned_in{};  ///< The step in which memory last came back.
    Bytes last_size = 0;                       ///< What the last swap aimed at,
    Bytes out_of_reach = 0;                    ///< and by how much it fell short.
    std::size_t next_swap = 0;  ///< After a swap that changed little, the next waits for this step.
    std::size_t patience = 0;
  };
  struct Candidate {
    Tracked* tensor;
    double cost;
  };

  /// The cheapest first. Those that were born after `latest` are left out.
  [[nodiscard]] std::vector<Candidate> ranked(Forecast::Tick latest) const;
  [[nodiscard]] static std::vector<Address> addresses_of(const std::vector<Candidate>& candidates);
  /// How many bytes should be in host pages.
  [[nodiscard]] Bytes target(const std::vector<Candidate>& candidates, const Step& step,
                             Bytes usable) const;
  /// Brings that about, if it is worth a swap.
  void arrange(const std::vector<Candidate>& candidates, Bytes size, const Room::Reading& room,
               const Caller& caller);
  [[nodiscard]] bool is_worth_exchanging(const std::vector<Candidate>& candidates, Bytes size,
                                         Bytes least);
  void note_demotion();
  void count_passes(const OffloadReport& report, Bytes on_host, Forecast::Tick events);

  /// Serials count through the whole process, from 1. Ties must not depend on earlier pools.
  std::uint64_t earlier_serials_ = Inventory::next_serial() - 1;
  Pool& pool_;
  const Runtime& runtime_;
  const Forecast& forecast_;
  Inventory& inventory_;
  Scheduler& scheduler_;
  Meter& meter_;
  const Means& means_;
  Gate* gate_ = nullptr;

  Bytes on_host_ = 0;  ///< At the last look. A pause or a neighbour may have changed it since.
  Instant next_try_;
  Learned learned_;
  std::size_t remembered_ = 1;  ///< The plan covers the worst of so many steps.
};

}  // namespace torch_pool
