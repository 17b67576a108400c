#include "random_job.h"

#include <array>
#include <bit>

namespace torch_pool::testing {
namespace {

constexpr std::size_t kStreams = 3;
constexpr std::size_t kMostTensors = 24;
constexpr std::size_t kMostGraphs = 2;

using Stamp = std::array<std::uint8_t, sizeof(std::uint64_t)>;

/// Both ends of a tensor and a place in each of its pages, each with a value of its own.
template <typename Visit>
void for_each_stamp(Range range, std::uint64_t owner, const Visit& visit) {
  const auto stamp_at = [&](Bytes offset) {
    visit(range.start + offset, std::bit_cast<Stamp>((owner << 32U) ^ owner ^ offset));
  };
  for (Bytes offset = 0; offset < range.size; offset += 2 * kMiB) stamp_at(offset);
  stamp_at(range.size - sizeof(Stamp));
}

template <typename Item>
Item take_at(std::vector<Item>& items, std::size_t at) {
  std::swap(items[at], items.back());
  Item item = std::move(items.back());
  items.pop_back();
  return item;
}

}  // namespace

RandomJob::RandomJob(Pool& pool, SimDriver& device, const Options& options)
    : pool_(pool),
      device_(device),
      options_(options),
      random_(options.seed),
      last_owner_((options.number + 1) << 24U),
      owed_(kStreams),
      region_(make_tag("job " + std::to_string(options.number))) {
  if (options.has_external_stream) {
    streams_.push_back(device_.create_external_stream());
    // The pool can protect only the streams that it has heard of.
    anchor_ = pool_.allocate({1, {streams_[0]}}).block;
  }
  while (streams_.size() < kStreams + 1) streams_.push_back(device_.create_stream());
}

void RandomJob::step() {
  if (options_.world == nullptr) {
    take_usual_step();
    return;
  }
  const std::size_t roll = below(2000);
  if (roll < 4 || roll >= 1990) {
    const std::scoped_lock alone(*options_.world);
    roll == 0 ? pause_everything() : swap_pages();
    return;
  }
  const std::shared_lock together(*options_.world);
  if (roll < 30 && is_paused_) {
    resume_region();
  } else if (roll < 7) {
    pause_region();
  } else {
    take_usual_step();
  }
}

void RandomJob::take_usual_step() {
  const std::size_t roll = below(100);
  if (roll < 36 && tensors_.size() < kMostTensors) {
    make_tensor();
  } else if (roll < 62) {
    drop_tensor();
  } else if (roll < 70) {
    share_with_record_stream();
  } else if (roll < 75) {
    share_without_record_stream();
  } else if (roll < 76) {
    run_loop();
  } else if (roll < 93) {
    device_.advance(streams_[below(kStreams)], below(12));
  } else if (roll < 95 && options_.captures) {
    graphs_.size() < kMostGraphs ? capture_graph() : drop_graph();
  } else if (roll < 98) {
    replay_graph();
  } else {
    change_circumstances();
  }
}

void RandomJob::finish() {
  std::shared_lock<std::shared_mutex> together;
  if (options_.world != nullptr) together = std::shared_lock(*options_.world);
  for (const Tensor& tensor : std::exchange(paused_, {})) free(tensor.range);
  while (!tensors_.empty()) drop_tensor();
  while (!graphs_.empty()) drop_graph();
  for (const Range& orphan : orphans_) free(orphan);
  if (anchor_) free(*anchor_);
  owed_.clear();
  pool_.unreserve(std::exchange(reserved_, 0));
}

void RandomJob::swap_pages() {
  std::vector<Address> cold;
  for (const Tensor& tensor : tensors_) {
    if (below(4) != 0) cold.push_back(tensor.range.start);
  }
  const Bytes size = below(device_.traits().capacity / 2);
  const std::array<std::function<void()>, 5> ways{
      [&] { pool_.unspill(); }, [&] { pool_.demotion().promote_all({}, true); },
      [&] { pool_.demotion().demote_any(size, false, {}); },
      [&] { pool_.demotion().demote(cold, size, {}); },
      [&] { pool_.demotion().arrange(cold, size, {}); }};
  call_pool(ways.at(below(ways.size())));
}

void RandomJob::pause_region() {
  call_pool([&] {
    pool_.pause(region_, Contents::keep);
    is_paused_ = true;
    std::ranges::copy_if(tensors_, std::back_inserter(paused_), &Tensor::in_region);
    std::erase_if(tensors_, [](const Tensor& tensor) { return tensor.in_region; });
  });
}

void RandomJob::resume_region() {
  if (!paused_.empty() && below(4) == 0) free(take_at(paused_, below(paused_.size())).range);
  call_pool([&] {
    try {
      pool_.resume(region_);
    } catch (const PauseError& error) {
      // With nothing in it, it may have been resumed along with everything else.
      if (!std::string(error.what()).ends_with("is not paused")) throw;
    }
    is_paused_ = false;
    std::ranges::move(std::exchange(paused_, {}), std::back_inserter(tensors_));
  });
  if (!is_paused_ && below(2) == 0) pool_.release_pause_memory();
}

void RandomJob::pause_everything() {
  // Another job's region may not fit back beside the rest.
  if (pool_.stats().paused_bytes.current > 0) return;
  bool paused = false;
  call_pool([&] {
    pool_.pause(nullptr, Contents::keep);
    paused = true;
  });
  if (!paused) return;
  call_pool([&] {
    pool_.resume(nullptr);
    paused = false;
  });
  if (!paused) return;
  device_.set_neighbour(0);
  pool_.configure([](Settings& settings) { settings = {}; });
  pool_.resume(nullptr);
}

Bytes RandomJob::any_size() {
  const std::array<Bytes, 4> largest{4 * kKiB, kMiB, 12 * kMiB, 48 * kMiB};
  return 1 + below(largest.at(below(largest.size())));
}

template <typename Call>
void RandomJob::call_pool(const Call& call) {
  in_pool = true;
  try {
    call();
  } catch (const OutOfMemory& error) {
    EXPECT(error.shortage().requested > 0);
  } catch (const PauseError&) {
    EXPECT(options_.world != nullptr);
  } catch (const DriverError& error) {
    EXPECT_EQ(std::string(error.what()), std::string("injected"));
  }
  in_pool = false;
}

std::optional<Range> RandomJob::allocate(Bytes size, Stream stream, Backing backing, Tag region) {
  std::optional<Range> range;
  const Request request{size, {stream}, backing, region};
  call_pool([&] { range = pool_.allocate(request).block; });
  return range;
}

void RandomJob::free(Range range) {
  in_pool = true;
  EXPECT(pool_.free(range.start));
  in_pool = false;
}

Stream RandomJob::ready(std::size_t stream) {
  for (const auto& event : owed_[stream]) device_.stream_wait(streams_[stream], event->handle());
  owed_[stream].clear();
  return streams_[stream];
}

void RandomJob::check_on(std::size_t stream, const Tensor& tensor) {
  device_.launch(ready(stream), tensor.range, tensor.owner, [tensor](const SimMemory& memory) {
    for_each_stamp(tensor.range, tensor.owner, [&](Address address, const Stamp& expected) {
      Stamp found{};
      memory.load(address, found);
      EXPECT(found == expected);
    });
  });
}

void RandomJob::hand_over(const Tensor& tensor, std::size_t to) {
  const Event written(device_, device_.record_event(streams_[tensor.stream]));
  device_.stream_wait(streams_[to], written.handle());
  check_on(to, tensor);
}

std::optional<RandomJob::Tensor> RandomJob::write_tensor(Bytes size, std::size_t stream,
                                                         Backing backing, bool in_region) {
  const auto range = allocate(size, streams_[stream], backing, in_region ? region_ : nullptr);
  if (!range) return std::nullopt;
  const Tensor tensor{*range, stream, ++last_owner_, in_region};
  device_.launch(ready(stream), tensor.range, tensor.owner, [tensor](const SimMemory& memory) {
    for_each_stamp(tensor.range, tensor.owner,
                   [&](Address address, const Stamp& stamp) { memory.store(address, stamp); });
  });
  return tensor;
}

void RandomJob::make_tensor() {
  const std::size_t stream = below(kStreams);
  const bool in_region = options_.world != nullptr && !is_paused_ && below(4) == 0;
  const Backing backing = below(20) == 0 ? Backing::plain : Backing::paged;
  if (const auto tensor = write_tensor(any_size(), stream, backing, in_region))
    tensors_.push_back(*tensor);
}

void RandomJob::drop(const std::optional<Tensor>& tensor) {
  if (!tensor) return;
  check_on(tensor->stream, *tensor);
  free(tensor->range);
}

void RandomJob::drop_tensor() {
  if (!tensors_.empty()) drop(take_at(tensors_, below(tensors_.size())));
}

/// The same few steps again and again, so that the pool makes loans. The last large tensor stays.
void RandomJob::run_loop() {
  const Bytes size = (4 * kMiB) + below(16 * kMiB);
  const std::size_t stream = below(kStreams);
  const std::size_t joining = below(4) == 0 ? below(kStreams) : stream;
  for (std::size_t left = 3 + below(5); left > 0; --left) {
    std::array<std::optional<Tensor>, 6> parts;
    for (auto& part : parts) part = write_tensor(size, stream);
    for (std::size_t at = 0; at < parts.size(); at += 2) drop(parts.at(at));
    const std::optional<Tensor> large = write_tensor(3 * size, joining);
    if (large && below(6) == 0) {
      const std::size_t to = below(kStreams);
      hand_over(*large, to);
      call_pool([&] { EXPECT(pool_.record_stream(large->range.start, device_, streams_[to])); });
    }
    large&& left == 1 ? tensors_.push_back(*large) : drop(large);
    for (std::size_t at = 1; at < parts.size(); at += 2) drop(parts.at(at));
    device_.advance(streams_[below(kStreams)], below(40));
  }
}

void RandomJob::share_with_record_stream() {
  if (tensors_.empty()) return;
  const Tensor& tensor = tensors_[below(tensors_.size())];
  const std::size_t to = below(kStreams);
  hand_over(tensor, to);
  call_pool([&] { EXPECT(pool_.record_stream(tensor.range.start, device_, streams_[to])); });
}

// As many prefetchers do: the owning stream waits for the user only before its own next kernel.
void RandomJob::share_without_record_stream() {
  if (tensors_.empty()) return;
  const Tensor tensor = take_at(tensors_, below(tensors_.size()));
  const std::size_t to = below(kStreams);
  hand_over(tensor, to);
  free(tensor.range);
  owed_[tensor.stream].push_back(
      std::make_unique<Event>(device_, device_.record_event(streams_[to])));
}

void RandomJob::capture_graph() {
  ++last_owner_;
  Graph graph{{last_owner_, 0}, last_owner_, {}, {}};
  const Stream stream = streams_.back();
  in_pool = true;
  Capture capture(pool_, device_, graph.id, {stream});
  in_pool = false;
  for (std::size_t left = below(8); left > 0; --left) {
    if (const auto range = allocate(any_size(), stream, Backing::paged)) {
      graph.touched.push_back(*range);
      below(4) == 0 ? graph.outputs.push_back(*range) : free(*range);
    }
    below(2) == 0 ? make_tensor() : drop_tensor();
  }
  call_pool([&] { EXPECT(capture.end()); });
  graphs_.push_back(std::move(graph));
}

void RandomJob::replay_graph() {
  if (graphs_.empty()) return;
  const Graph& graph = graphs_[below(graphs_.size())];
  const Stream stream = ready(below(kStreams));
  for (const Range& range : graph.touched) {
    device_.launch(stream, range, graph.owner, [range](const SimMemory& memory) {
      for_each_stamp(range, 0, [&](Address at, const Stamp& stamp) { memory.store(at, stamp); });
    });
  }
}

void RandomJob::drop_graph() {
  Graph graph = take_at(graphs_, below(graphs_.size()));
  pool_.private_pools().release(graph.id);
  for (const Range& orphan : std::exchange(orphans_, std::move(graph.outputs))) free(orphan);
}

void RandomJob::change_reservation() {
  pool_.unreserve(std::exchange(reserved_, 0));
  const Bytes size = below(device_.traits().capacity / 8);
  call_pool([&] {
    pool_.reserve(size);
    reserved_ = size;
  });
}

void RandomJob::change_settings() {
  const Bytes capacity = device_.traits().capacity;
  const auto now_and_then = [&](auto value) {
    return below(3) == 0 ? std::optional(value) : std::nullopt;
  };
  const Settings chosen{
      .page_size = now_and_then(2 * kMiB * (1 + below(3))),
      .slack = below(4) == 0 ? std::nullopt : std::optional(0.01 * static_cast<double>(below(3))),
      .max_pending = now_and_then(Quantity{below(capacity / 8)}),
      .fences = below(8) != 0,
      .budget = now_and_then(Quantity{(capacity / 2) + below(capacity)}),
      .headroom = Quantity{below(capacity / 3)},
      .spill = options_.world != nullptr ? std::optional(Quantity{below(capacity)}) : std::nullopt,
  };
  call_pool([&] { pool_.configure([&](Settings& settings) { settings = chosen; }); });
}

void RandomJob::change_circumstances() {
  const Bytes capacity = device_.traits().capacity;
  switch (below(5)) {
    case 0:
      device_.set_neighbour(below(capacity / 4));
      break;
    case 1:
      change_reservation();
      break;
    case 2:
      change_settings();
      break;
    case 3:
      call_pool([&] { std::ignore = pool_.survey(); });
      call_pool([&] { pool_.repay_headroom(); });
      break;
    default:
      call_pool([&] { pool_.trim({streams_[0]}); });
  }
}

}  // namespace torch_pool::testing
