#pragma once

#include "base/errors.h"

namespace torch_pool {

/// A pointer that is null, unknown or freed already.
class InvalidPointer : public Error {
 public:
  using Error::Error;
};

class InvalidSize : public Error {
 public:
  using Error::Error;
};

class OutOfBounds : public Error {
 public:
  using Error::Error;
};

/// Device memory where host memory is needed, or the like.
class WrongKind : public Error {
 public:
  using Error::Error;
};

class UseAfterClose : public Error {
 public:
  using Error::Error;
};

}  // namespace torch_pool
