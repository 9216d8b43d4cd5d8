#pragma once

#include <memory>
#include <utility>

#include "step/label.h"
#include "step/region.h"

namespace lowtide::runtime {

class OpenCall;

// Where in the user's program this thread is.
struct ThreadState {
  int forward_depth = 0;
  bool busy = false;      // The runtime itself is running ops, which are not to be recorded.
  bool unhooked = false;  // Its forward pass began unrecorded, and has no saved-tensor hooks yet.
  int unrecorded_task = -1;
  int ops_until_look = 0;
  step::Symbol module;
  std::shared_ptr<step::Region> region;
  OpenCall* call = nullptr;
};

inline ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

class Busy {
 public:
  Busy() : before_(std::exchange(this_thread().busy, true)) {}
  Busy(const Busy&) = delete;
  Busy& operator=(const Busy&) = delete;
  ~Busy() { this_thread().busy = before_; }

 private:
  bool before_;
};

}  // namespace lowtide::runtime
