#pragma once

#include <cstdlib>
#include <optional>
#include <random>
#include <shared_mutex>
#include <vector>

#include "rig.h"

namespace torch_pool::testing {

/// A seeded program that uses a pool as correct PyTorch programs do, and checks real bytes.
/// Several may share one pool, each on its own thread.
class RandomJob {
 public:
  struct Options {
    std::uint64_t seed = 0;
    std::uint64_t number = 0;  ///< Keeps the streams, owners and pools of jobs apart.
    bool captures = true;
    /// Null unless it also spills, demotes and pauses. Jobs on one pool share it, and hold it alone
    /// for what no other thread may run beside.
    std::shared_mutex* world = nullptr;
    bool has_external_stream = false;
  };

  RandomJob(Pool& pool, SimDriver& device, const Options& options);
  RandomJob(Rig& rig, const Options& options) : RandomJob(rig.pool, *rig.device, options) {}

  void step();
  /// Frees its tensors and releases its graphs.
  void finish();

  /// True while this thread is calling the pool, which is when a saboteur may strike.
  static inline thread_local bool in_pool = false;

 private:
  struct Tensor {
    Range range;
    std::size_t stream = 0;
    std::uint64_t owner = 0;
    bool in_region = false;
  };
  struct Graph {
    PoolId id;
    std::uint64_t owner = 0;
    std::vector<Range> touched;
    std::vector<Range> outputs;
  };

  [[nodiscard]] std::size_t below(std::size_t bound) { return random_() % bound; }
  [[nodiscard]] Bytes any_size();
  /// Calls the pool, which may run out of memory or meet a failing driver.
  template <typename Call>
  void call_pool(const Call& call);
  [[nodiscard]] std::optional<Range> allocate(Bytes size, Stream stream, Backing backing,
                                              Tag region = nullptr);
  void free(Range range);

  /// The stream, after the wait that it owes.
  [[nodiscard]] Stream ready(std::size_t stream);
  void check_on(std::size_t stream, const Tensor& tensor);
  void hand_over(const Tensor& tensor, std::size_t to);

  void take_usual_step();
  [[nodiscard]] std::optional<Tensor> write_tensor(Bytes size, std::size_t stream,
                                                   Backing backing = Backing::paged,
                                                   bool in_region = false);
  void make_tensor();
  void drop(const std::optional<Tensor>& tensor);
  void run_loop();
  void drop_tensor();
  void share_with_record_stream();
  void share_without_record_stream();
  void capture_graph();
  void replay_graph();
  void drop_graph();
  void change_reservation();
  void change_settings();
  void change_circumstances();
  void swap_pages();
  void pause_region();
  void resume_region();
  void pause_everything();

  Pool& pool_;
  SimDriver& device_;
  Options options_;
  std::mt19937_64 random_;
  std::uint64_t last_owner_;
  std::vector<Stream> streams_;
  std::vector<std::vector<std::unique_ptr<Event>>> owed_;
  std::vector<Tensor> tensors_;
  std::vector<Graph> graphs_;
  std::vector<Range> orphans_;  ///< Outputs that outlive their graphs.
  std::optional<Range> anchor_;
  Bytes reserved_ = 0;
  Tag region_;
  bool is_paused_ = false;
  std::vector<Tensor> paused_;
};

}  // namespace torch_pool::testing
