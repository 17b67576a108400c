#include "driver/cuda_fingerprints.h"

#include <algorithm>
#include <random>

namespace torch_pool {
namespace {

constexpr unsigned kRangesPerLaunch = 256;
constexpr unsigned kBlocksPerRange = 64;
constexpr unsigned kThreadsPerBlock = 256;

// The driver compiles this, so building torch_pool needs no nvcc. Each row of the grid hashes one
// range, and each block writes the sum of its threads.
constexpr const char* kFingerprintKernel = R"(
.version 6.0
.target sm_60
.address_size 64
.visible .entry fingerprint(.param .u64 ranges, .param .u64 sums, .param .u64 key) {
  .shared .align 16 .u64 total[2];
  .reg .pred first, done;
  .reg .u32 thread, block, row, threads, blocks, number;
  .reg .u64 place, start, size, at, stride, seed, mixed, shifted, a, b, low, high;

  mov.u32 thread, %tid.x;
  mov.u32 block, %ctaid.x;
  mov.u32 row, %ctaid.y;
  mov.u32 threads, %ntid.x;
  mov.u32 blocks, %nctaid.x;
  mov.u64 low, 0;
  mov.u64 high, 0;
  setp.eq.u32 first, thread, 0;
  @first st.shared.v2.u64 [total], {low, high};
  bar.sync 0;

  ld.param.u64 place, [ranges];
  mad.wide.u32 place, row, 16, place;
  ld.v2.u64 {start, size}, [place];
  ld.param.u64 seed, [key];
  mad.lo.u32 number, block, threads, thread;
  mul.wide.u32 at, number, 16;
  mul.lo.u32 number, blocks, threads;
  mul.wide.u32 stride, number, 16;

next:
  setp.ge.u64 done, at, size;
  @done bra finish;
  add.u64 place, start, at;
  ld.global.v2.u64 {a, b}, [place];
  // The two keys of this place come from the multipliers of SplitMix64.
  mad.lo.u64 mixed, at, 0x9E3779B97F4A7C15, seed;
  shr.u64 shifted, mixed, 30;
  xor.b64 mixed, mixed, shifted;
  mul.lo.u64 mixed, mixed, 0xBF58476D1CE4E5B9;
  shr.u64 shifted, mixed, 27;
  xor.b64 mixed, mixed, shifted;
  add.u64 a, a, mixed;
  mul.lo.u64 mixed, mixed, 0x94D049BB133111EB;
  shr.u64 shifted, mixed, 31;
  xor.b64 mixed, mixed, shifted;
  add.u64 b, b, mixed;
  mad.lo.u64 low, a, b, low;
  mad.hi.u64 high, a, b, high;
  add.u64 at, at, stride;
  bra next;

finish:
  red.shared.add.u64 [total], low;
  red.shared.add.u64 [total + 8], high;
  bar.sync 0;
  @!first ret;
  ld.shared.v2.u64 {low, high}, [total];
  ld.param.u64 place, [sums];
  mad.lo.u32 number, row, blocks, block;
  mad.wide.u32 place, number, 16, place;
  st.v2.u64 [place], {low, high};
  ret;
}
)";

}  // namespace

/// In pinned memory, because the device may be full.
struct CudaFingerprints::Tables {
  std::array<Range, kRangesPerLaunch> ranges;
  std::array<std::array<Fingerprint, kBlocksPerRange>, kRangesPerLaunch> sums;
};

void CudaFingerprints::load() {
  if (tables_ == nullptr) {
    void* memory = nullptr;
    api_.check(api_.cuMemHostAlloc(&memory, sizeof(Tables), 0), "cuMemHostAlloc");
    tables_ = new (memory) Tables{};
  }
  std::random_device random;
  key_ = std::uniform_int_distribution<std::uint64_t>()(random);
  CUmodule module = nullptr;
  api_.check(api_.cuModuleLoadData(&module, kFingerprintKernel), "cuModuleLoadData");
  api_.check(api_.cuModuleGetFunction(&kernel_, module, "fingerprint"), "cuModuleGetFunction");
}

std::vector<Fingerprint> CudaFingerprints::take(CUstream stream, std::span<const Range> ranges) {
  const std::scoped_lock lock(mutex_);
  if (kernel_ == nullptr) load();
  std::vector<Fingerprint> prints;
  while (prints.size() < ranges.size()) {
    const auto count = std::min<std::size_t>(ranges.size() - prints.size(), kRangesPerLaunch);
    std::ranges::copy(ranges.subspan(prints.size(), count), tables_->ranges.begin());
    void* given = &tables_->ranges;
    void* sums = &tables_->sums;
    std::array<void*, 3> arguments{static_cast<void*>(&given), static_cast<void*>(&sums), &key_};
    api_.check(api_.cuLaunchKernel(kernel_, kBlocksPerRange, static_cast<unsigned>(count), 1,
                                   kThreadsPerBlock, 1, 1, 0, stream, arguments.data(), nullptr),
               "cuLaunchKernel");
    api_.check(api_.cuStreamSynchronize(stream), "cuStreamSynchronize");
    for (const auto& row : std::span(tables_->sums).first(count)) {
      Fingerprint& print = prints.emplace_back();
      for (const auto& [low, high] : row) print = {print[0] + low, print[1] + high};
    }
  }
  return prints;
}

}  // namespace torch_pool
