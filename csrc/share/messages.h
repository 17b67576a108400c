#pragma once

#include <span>

#include "pages/page.h"
#include "share/channel.h"

namespace torch_pool {

/// The first word of a message to a keeper. `torch_pool/_core/keeper.py` has the same list.
///
/// The sender has one connection. A receiver has one for `fetch`, and another for its notes, on
/// which it also gets *recalls*: lists of the pages that it must let go of.
enum class Say : std::uint8_t {
  // From the sender:
  keep,            ///< Pages, with a descriptor each. The answer is whether there was room.
  drop,            ///< Pages that were released. No answer.
  is_recalling,    ///< The answer is whether a running receiver has yet to let go of some.
  which_are_done,  ///< For each share its block, serial and time of sending. One answer for each.
  // From a receiver:
  fetch,  ///< Pages. The answer is whether all are still there, and has their descriptors.
  // A receiver's notes, which get no answer:
  hello,   ///< Its process id.
  hold,    ///< Pages that it is about to fetch.
  open,    ///< A share's block and serial, and the time.
  close,   ///< A share's serial.
  let_go,  ///< It has dealt with the last recall.
};

inline Channel::Words message(Say say, std::initializer_list<std::uint64_t> rest = {}) {
  Channel::Words words{static_cast<std::uint64_t>(say)};
  words.insert(words.end(), rest);
  return words;
}

inline Channel::Words message(Say say, std::span<const SharedPage> pages) {
  Channel::Words words = message(say);
  for (const SharedPage& page : pages) words.push_back(static_cast<std::uint64_t>(page.name));
  return words;
}

/// All processes of a machine share this clock.
inline std::uint64_t to_word(std::chrono::steady_clock::time_point time) {
  return static_cast<std::uint64_t>(std::chrono::nanoseconds(time.time_since_epoch()).count());
}

}  // namespace torch_pool
