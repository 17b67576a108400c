#include "driver/cuda_red_zones.h"

#include <algorithm>

namespace torch_pool {
namespace {

constexpr std::size_t kZonesPerCheck = 32;
constexpr std::size_t kReportSlots = 64;
constexpr unsigned kZoneThreads = 512;
constexpr Bytes kMostPaintingBlocks = 4096;

// The driver compiles these. They spell out the layouts of `RedZones` and `Reports`, and the first
// two constants above. A shift by 64 or more gives zero.
constexpr const char* kRedZoneKernels = R"(
.version 6.0
.target sm_60
.address_size 64
.global .align 8 .u64 reported;

.visible .entry paint(.param .align 8 .b8 zones[64]) {
  .reg .pred done, before;
  .reg .u32 thread, block, threads, blocks, bits;
  .reg .u64 at, end, tensor, tensor_end, pattern, stride, word;
  .reg .s64 inside;

  ld.param.u64 at, [zones];
  ld.param.u64 end, [zones + 8];
  ld.param.u64 tensor, [zones + 16];
  ld.param.u64 tensor_end, [zones + 24];
  ld.param.u64 pattern, [zones + 32];
  add.u64 end, end, at;
  add.u64 tensor_end, tensor_end, tensor;
  mov.u32 thread, %tid.x;
  mov.u32 block, %ctaid.x;
  mov.u32 threads, %ntid.x;
  mov.u32 blocks, %nctaid.x;
  mad.lo.u32 thread, block, threads, thread;
  mad.wide.u32 at, thread, 8, at;
  mul.lo.u32 threads, threads, blocks;
  mul.wide.u32 stride, threads, 8;

next:
  setp.ge.u64 done, at, end;
  @done ret;
  // The low bytes of this word that are the tensor's get every bit set.
  sub.s64 inside, tensor_end, at;
  max.s64 inside, inside, 0;
  min.s64 inside, inside, 8;
  setp.lt.u64 before, at, tensor;
  @before mov.s64 inside, 0;
  cvt.u32.s64 bits, inside;
  mul.lo.u32 bits, bits, 8;
  shl.b64 word, 0xFFFFFFFFFFFFFFFF, bits;
  not.b64 word, word;
  or.b64 word, word, pattern;
  st.global.u64 [at], word;
  add.u64 at, at, stride;
  bra next;
}

// Each block of the grid checks one tensor's zones.
.visible .entry check(.param .u64 reports, .param .align 8 .b8 all[2048]) {
  .shared .align 8 .u64 lowest;
  .reg .pred first, done, after, same;
  .reg .u32 thread, block, threads, bits;
  .reg .u64 zones, at, end, tensor, tensor_end, pattern, skipped, stride, place, word, mask;
  .reg .u64 serial, slot, flag;
  .reg .s64 inside;

  mov.u32 thread, %tid.x;
  mov.u32 block, %ctaid.x;
  mov.u32 threads, %ntid.x;
  setp.eq.u32 first, thread, 0;
  @first st.shared.u64 [lowest], 0xFFFFFFFFFFFFFFFF;
  bar.sync 0;

  mov.u64 zones, all;
  mad.wide.u32 zones, block, 64, zones;
  ld.param.u64 at, [zones];
  ld.param.u64 end, [zones + 8];
  ld.param.u64 tensor, [zones + 16];
  ld.param.u64 tensor_end, [zones + 24];
  ld.param.u64 pattern, [zones + 32];
  add.u64 end, end, at;
  and.b64 skipped, tensor_end, 0xFFFFFFFFFFFFFFF8;
  add.u64 tensor_end, tensor_end, tensor;
  mad.wide.u32 at, thread, 8, at;
  mul.wide.u32 stride, threads, 8;

next_word:
  mov.u64 place, at;
  add.u64 at, at, stride;
  setp.ge.u64 after, place, tensor;
  @after add.u64 place, place, skipped;
  setp.ge.u64 done, place, end;
  @done bra finish;
  ld.global.u64 word, [place];
  xor.b64 word, word, pattern;
  // The low bytes of the first word after the tensor may still be its own.
  sub.s64 inside, tensor_end, place;
  max.s64 inside, inside, 0;
  @!after mov.s64 inside, 0;
  cvt.u32.s64 bits, inside;
  mul.lo.u32 bits, bits, 8;
  shl.b64 mask, 0xFFFFFFFFFFFFFFFF, bits;
  and.b64 word, word, mask;

next_byte:
  setp.eq.u64 same, word, 0;
  @same bra next_word;
  and.b64 mask, word, 0xFF;
  setp.eq.u64 same, mask, 0;
  @!same red.shared.min.u64 [lowest], place;
  @!same st.global.u8 [place], pattern;
  shr.u64 word, word, 8;
  add.u64 place, place, 1;
  bra next_byte;

finish:
  bar.sync 0;
  @!first ret;
  ld.shared.u64 place, [lowest];
  setp.eq.u64 same, place, 0xFFFFFFFFFFFFFFFF;
  @same ret;
  atom.global.add.u64 serial, [reported], 1;
  add.u64 serial, serial, 1;
  ld.param.u64 flag, [reports];
  and.b64 slot, serial, 63;
  mad.lo.u64 slot, slot, 80, flag;
  add.u64 slot, slot, 8;
  // An earlier report that the host has not taken stays.
  ld.volatile.u64 word, [slot + 72];
  setp.eq.u64 same, word, 0;
  @!same ret;
  mov.u64 at, 0;

next_field:
  add.u64 mask, zones, at;
  ld.param.u64 word, [mask];
  add.u64 mask, slot, at;
  st.volatile.u64 [mask], word;
  add.u64 at, at, 8;
  setp.eq.u64 done, at, 64;
  @!done bra next_field;
  st.volatile.u64 [slot + 64], place;
  membar.sys;
  st.volatile.u64 [slot + 72], serial;
  membar.sys;
  st.volatile.u64 [flag], serial;
  ret;
}
)";

}  // namespace

/// In pinned memory, where the host can look without a driver call.
struct CudaRedZones::Reports {
  struct Slot {
    Damage damage;
    std::atomic<std::uint64_t> serial;  ///< Zero while the slot is free.
  };
  static_assert(sizeof(RedZones) == 64 && sizeof(Slot) == 80);

  std::atomic<std::uint64_t> any;
  std::array<Slot, kReportSlots> slots;
};

void CudaRedZones::load() {
  if (reports_ != nullptr) return;
  const std::scoped_lock lock(mutex_);
  if (reports_ != nullptr) return;
  CUmodule module = nullptr;
  api_.check(api_.cuModuleLoadData(&module, kRedZoneKernels), "cuModuleLoadData");
  api_.check(api_.cuModuleGetFunction(&paint_, module, "paint"), "cuModuleGetFunction");
  api_.check(api_.cuModuleGetFunction(&check_, module, "check"), "cuModuleGetFunction");
  void* memory = nullptr;
  api_.check(api_.cuMemHostAlloc(&memory, sizeof(Reports), 0), "cuMemHostAlloc");
  reports_ = new (memory) Reports{};
}

void CudaRedZones::paint(CUstream stream, RedZones zones) {
  load();
  constexpr Bytes kPerPass = Bytes{kZoneThreads} * 8;
  const auto blocks =
      static_cast<unsigned>(std::min((zones.block.size / kPerPass) + 1, kMostPaintingBlocks));
  void* argument = &zones;
  api_.check(
      api_.cuLaunchKernel(paint_, blocks, 1, 1, kZoneThreads, 1, 1, 0, stream, &argument, nullptr),
      "cuLaunchKernel");
}

void CudaRedZones::check(CUstream stream, std::span<const RedZones> all) {
  load();
  Reports* reports = reports_;
  std::array<RedZones, kZonesPerCheck> batch{};
  std::array<void*, 2> arguments{static_cast<void*>(&reports), batch.data()};
  while (!all.empty()) {
    const std::size_t count = std::min(all.size(), batch.size());
    std::ranges::copy(all.first(count), batch.begin());
    api_.check(api_.cuLaunchKernel(check_, static_cast<unsigned>(count), 1, 1, kZoneThreads, 1, 1,
                                   0, stream, arguments.data(), nullptr),
               "cuLaunchKernel");
    all = all.subspan(count);
  }
}

std::optional<Damage> CudaRedZones::take_damage() {
  Reports* const reports = reports_;
  if (reports == nullptr || reports->any == 0) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  reports->any = 0;
  std::optional<Damage> first;
  std::uint64_t earliest = ~std::uint64_t{0};
  for (Reports::Slot& slot : reports->slots) {
    const std::uint64_t serial = slot.serial;
    if (serial == 0) continue;
    if (serial < earliest) first = slot.damage;
    earliest = std::min(earliest, serial);
    slot.serial = 0;
  }
  return first;
}

}  // namespace torch_pool
