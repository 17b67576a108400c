#include "offload/demotion_plan.h"

#include <cmath>

#include "base/hash.h"
#include "uses/turnstile.h"

namespace torch_pool {

void DemotionPlan::start(Gate& gate) {
  gate_ = &gate;
  learned_ = {.step_began = forecast_.now()};
}

void DemotionPlan::sample(Bytes need) {
  Step& step = learned_.step;
  step.need = std::max(step.need, need);
  step.floor = std::max(step.floor, surplus(need, inventory_.idle_movable_bytes()));
}

void DemotionPlan::note_free(const Tracked& tensor) {
  const bool has_lasted = tensor.is_lasting && tensor.born < learned_.step_before_began;
  // Gradients that add up over several passes will be made again.
  if (has_lasted && !tensor.is_rewritten) learned_.step.freed += tensor.size;
}

bool DemotionPlan::close_step(const OffloadReport& report, const Caller& caller) {
  const auto [need, floor, freed] = std::exchange(learned_.step, {});
  const Step ended{surplus(need, freed), surplus(floor, freed)};
  const Forecast::Tick began = std::exchange(learned_.step_began, forecast_.now());
  learned_.step_before_began = began;
  for (const auto& [address, tensor] : inventory_.all()) {
    tensor->last_crossings = std::exchange(tensor->crossings, 0);
  }
  const Room::Reading room = pool_.room().measure();
  if (room.on_host != on_host_) look_again();
  // In the first, tensors that are older than the gate could not move.
  if (learned_.steps++ == 0) return false;
  count_passes(report, room.on_host, forecast_.now() - began);

  const std::vector<Candidate> candidates = ranked(began);
  std::deque<std::optional<Bytes>>& targets = learned_.targets;
  for (std::optional<Bytes>& each : targets) {
    if (freed > 0) each = each > freed ? std::optional(each.value_or(0) - freed) : std::nullopt;
  }
  targets.push_front(ended.need > room.usable
                         ? std::optional(target(candidates, ended, room.usable))
                         : std::nullopt);
  targets.resize(std::min(targets.size(), kOffload.most_steps));
  const auto most_of = [&](std::size_t steps) {
    const auto count = static_cast<std::ptrdiff_t>(std::min(steps, targets.size()));
    return *std::max_element(targets.begin(), targets.begin() + count);
  };
  // A job that has room again gets its memory back a step sooner than one that still overflows.
  const bool fits = !most_of(remembered_);
  if (means_.host)
    arrange(candidates, fits ? 0 : most_of(remembered_ + 1).value_or(0), room, caller);
  return fits;
}

void DemotionPlan::arrange(const std::vector<Candidate>& candidates, Bytes size,
                           const Room::Reading& room, const Caller& caller) {
  const Bytes least = room.usable / kOffload.room_per_swap;
  const bool is_too_little = size > room.on_host + learned_.out_of_reach + (least / 4);
  const bool is_too_much = room.on_host > (size > 0 ? size + least : 0);
  const bool is_due = is_worth_exchanging(candidates, size, least) || is_too_little || is_too_much;
  const bool has_much_to_gain = room.on_host > size + least && size < learned_.last_size;
  if (!is_due || (learned_.steps < learned_.next_swap && !has_much_to_gain)) return;
  if (size == 0) scheduler_.drop_staged();
  scheduler_.make_room(surplus(room.on_host, size));
  const Bytes moved =
      swap_pages([&] { return pool_.demotion().arrange(addresses_of(candidates), size, caller); });
  if (is_too_little && moved > 0) note_demotion();
  if (is_too_much && moved > 0) learned_.returned_in = learned_.steps;
  // Only whole pages move, and only while the other threads allow it.
  learned_.out_of_reach = moved > 0 ? surplus(size, on_host_) : 0;
  learned_.patience =
      moved > least / 4 ? 0 : std::min((2 * learned_.patience) + 1, kOffload.most_steps);
  learned_.next_swap = learned_.steps + learned_.patience + 1;
  learned_.last_size = size;
  learned_.regret = 0;
}

void DemotionPlan::note_demotion() {
  const std::optional<std::size_t> step = std::exchange(learned_.returned_in, std::nullopt);
  if (step && learned_.steps < *step + kOffload.relapse) {
    remembered_ = std::min(4 * remembered_, kOffload.most_steps);
  }
}

void DemotionPlan::count_passes(const OffloadReport& report, Bytes on_host, Forecast::Tick events) {
  if (report.activations == 0) return;
  const double now = static_cast<double>(report.released) / static_cast<double>(report.activations);
  // A step in which the forecast was wrong sends some tensors once or twice more.
  const double passes = std::max(std::min(now, std::exchange(learned_.last_passes, now)), now - 2);
  const double rate = passes / static_cast<double>(events);
  // Once fixed tensors have taken their place, the few that still leave say little.
  double& known = learned_.passes_per_event;
  known = report.activations > on_host ? rate : std::max(rate, known);
}

/// Movable tensors make up the rest. They cross the bus twice in each pass, but mostly while
/// kernels run. So a fixed tensor goes in their place if it crosses only once in
/// a step, or less than once in a pass.
Bytes DemotionPlan::target(const std::vector<Candidate>& candidates, const Step& step,
                           Bytes usable) const {
  const double passes = learned_.passes_per_event * static_cast<double>(forecast_.step_length());
  Bytes cheap = 0;
  Bytes all = 0;
  for (const auto& [tensor, cost] : candidates) {
    cheap += cost <= std::max(1.0, passes - 0.5) ? tensor->size : 0;
    all += tensor->size;
  }
  // A small shortfall would send a whole tensor in each pass, so it aims a little higher.
  const Bytes room = usable - scheduler_.reserve(usable) - (usable / kOffload.room_per_swap / 2);
  return std::clamp(surplus(step.floor, room), std::min(cheap, step.need - room), all);
}

/// Whether keeping the wrong tensors on the host has by now cost as much as swapping them would.
bool DemotionPlan::is_worth_exchanging(const std::vector<Candidate>& candidates, Bytes size,
                                       Bytes least) {
  double marginal = 0;
  double loss = 0;
  Bytes misplaced = 0;
  for (Bytes before = 0; const auto& [tensor, cost] : candidates) {
    if (std::exchange(before, before + tensor->size) < size) {
      marginal = cost;
    } else if (cost > marginal) {
      misplaced += tensor->demoted;
      loss += (cost - marginal) * static_cast<double>(tensor->demoted);
    }
  }
  double& regret = learned_.regret;
  regret = misplaced > least / 4 ? regret + loss : 0;
  return regret > 0 && regret >= kOffload.cost_of_swap * static_cast<double>(misplaced);
}

std::vector<DemotionPlan::Candidate> DemotionPlan::ranked(Forecast::Tick latest) const {
  const std::vector<Address> workspaces = gate_->workspaces();
  std::vector<Candidate> candidates;
  for (const auto& [address, tensor] : inventory_.all()) {
    if (tensor->is_movable || tensor->state != Tracked::State::in_block || tensor->born > latest) {
      continue;
    }
    const double cost =
        std::max(tensor->crossings, tensor->last_crossings) +
        (tensor->is_exposed ? kOffload.cost_of_pointer : 0) +
        (tensor->is_in_graph ? kOffload.cost_of_graph : 0) +
        (std::ranges::count(workspaces, address) > 0 ? kOffload.cost_of_workspace : 0);
    candidates.push_back({tensor.get(), std::round(4 * cost) / 4});
  }
  std::ranges::sort(candidates, {}, [&](const Candidate& each) {
    return std::pair{each.cost, scattered(each.tensor->serial - earlier_serials_)};
  });
  return candidates;
}

std::vector<Address> DemotionPlan::addresses_of(const std::vector<Candidate>& candidates) {
  std::vector<Address> addresses;
  addresses.reserve(candidates.size());
  for (const Candidate& each : candidates) addresses.push_back(each.tensor->address);
  return addresses;
}

Bytes DemotionPlan::demote_for_request(Bytes size, const Caller& caller) {
  if (!means_.host) return 0;
  const std::vector<Candidate> candidates = ranked(forecast_.now());
  const auto is_on_host = [](const Candidate& each) {
    return each.tensor->demoted == each.tensor->size;
  };
  if (std::ranges::all_of(candidates, is_on_host)) return 0;
  size = std::max(size, pool_.room().read().usable / kOffload.room_per_swap);
  const Bytes moved =
      swap_pages([&] { return pool_.demotion().demote(addresses_of(candidates), size, caller); });
  if (moved > 0) note_demotion();
  return moved;
}

Bytes DemotionPlan::demote_for_budget(Bytes size, const Caller& caller) {
  if (!means_.host) return 0;
  const std::vector<Address> cold = addresses_of(ranked(forecast_.now()));
  return swap_pages([&] {
    const Bytes moved = pool_.demotion().demote(cold, size, caller);
    return moved + (moved < size ? pool_.demotion().demote_any(size - moved, true, caller) : 0);
  });
}

void DemotionPlan::look_again() {
  on_host_ = pool_.room().read().on_host;
  for (const auto& [address, tensor] : inventory_.all()) {
    if (tensor->state != Tracked::State::in_block) continue;
    tensor->demoted = pool_.demotion().on_host(address);
    if (tensor->demoted == 0) tensor->copy.reset();
    scheduler_.list(*tensor);
  }
}

Bytes DemotionPlan::swap_pages(const std::function<Bytes()>& swap) {
  Bytes moved = 0;
  Instant start = Instant::clock::now();
  if (start < next_try_) return 0;
  // What has moved before an error is noticed at the end of the step.
  runtime_.let_others_run([&] {
    // Queued work may need the other threads, so it is waited for before they are held up.
    pool_.wait_for_devices();
    start = Instant::clock::now();
    if (turnstile::alone(runtime_, pool_, [&] { moved = swap(); })) return;
    const Instant now = Instant::clock::now();
    next_try_ = now + (kOffload.pause_per_refusal * (now - start));
  });
  meter_.step().waiting += Instant::clock::now() - start;
  look_again();
  return moved;
}

}  // namespace torch_pool
