#pragma once

#include "driver/driver.h"

namespace torch_pool {

/// A job cannot get in line before it has a context, and that takes memory too. So if the device is
/// nearly full, this has the cooperating jobs release their idle memory, and waits a little for
/// that. It creates no context, and never fails.
void make_room_for_context(Driver& device);

}  // namespace torch_pool
