#pragma once

#include <vector>

#include "device/device.h"

namespace lowtide::device {

// The streams that the model computes on: nearly always one. A tensor does not say which of them wrote it, will read it
// or owns its block, so whatever lowtide does is ordered against all of them.
class ComputeStreams {
 public:
  explicit ComputeStreams(Device& device) : device_(device) {}

  // Each of these first adds the calling thread's stream.
  const std::vector<StreamId>& all();
  // `stream` waits for what has been queued on the others.
  void precede(StreamId stream, Wait reason);
  // Each waits for the event.
  void follow(const Event& event, Wait reason);
  // Each waits for the others.
  void join();

 private:
  Device& device_;
  std::vector<StreamId> streams_;
};

}  // namespace lowtide::device
