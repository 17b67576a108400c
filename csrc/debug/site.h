#pragma once

#include <cstdint>
#include <string>

namespace torch_pool {

/// A place in the program that hands tensors to the device. None is ever destroyed.
struct Site {
  enum class Kind : std::uint8_t {
    own_operator,  ///< One of PyTorch's own, whose schema says what it writes.
    launch,        ///< A Triton or compiled kernel. It may write to any of its tensors.
    foreign_call,  ///< Another library's operator or function. It may keep their addresses too.
    pointer,       ///< The program has taken an address, and may use it at any time or never.
  };

  Kind kind = Kind::own_operator;
  std::string text;  ///< Such as "train.py:12 in step (aten::add)".
};

}  // namespace torch_pool
