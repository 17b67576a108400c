#pragma once

#include "gate/passage.h"

namespace torch_pool {

/// One call that is given tensors, as the debugging allocators of their devices hear of it.
///
/// While it lives, what its thread allocates counts as its work.
class CheckedCall {
 public:
  /// What only the language that the program is written in can do.
  struct Language {
    /// Where the calling thread is. `what` names the call, and must never be destroyed.
    const Site& (*locate)(Site::Kind kind, std::string_view what) = nullptr;
    void (*raise)(const std::string& message) = nullptr;
  };

  /// Call before `DeviceGate::start_debugging`.
  static void set_language(Language language) { language_ = language; }
  /// False too inside one of PyTorch's own operators, whose inner calls are its own affair.
  [[nodiscard]] static bool is_wanted();
  [[nodiscard]] static Receipt allocate(DeviceGate& gate, const Request& request);
  /// The program is about to get an address in `storage`, for a launch or to keep.
  static void note_pointer(c10::StorageImpl& storage, Site::Kind kind);
  static void check_all();
  /// Throws the language's error for a bug that has come to light on any device.
  static void raise_any();

  CheckedCall(Site::Kind kind, std::string_view what);
  CheckedCall(const CheckedCall&) = delete;
  CheckedCall& operator=(const CheckedCall&) = delete;
  ~CheckedCall();

  /// Arguments come before `begin`, and results after it.
  void add(const c10::IValue& value, bool is_written);
  /// These two may throw, as `raise_any` does.
  void begin();
  void end();

 private:
  using Step = void (DebugAllocator::*)(const Site&, Stream,
                                        std::span<const DebugAllocator::Operand>);

  [[nodiscard]] const Site& site();
  void tell_each(Step step);

  static Language language_;
  Site::Kind kind_;
  std::string_view what_;
  const Site* site_ = nullptr;
  CheckedCall* outer_;
  c10::SmallVector<std::pair<DeviceGate*, c10::SmallVector<DebugAllocator::Operand, 4>>, 1> legs_;
};

}  // namespace torch_pool
