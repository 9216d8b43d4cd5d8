#include "device/streams.h"

#include <algorithm>

namespace lowtide::device {

const std::vector<StreamId>& ComputeStreams::all() {
  const StreamId current = device_.current_stream();
  if (std::ranges::count(streams_, current) == 0) streams_.push_back(current);
  return streams_;
}

void ComputeStreams::precede(StreamId stream, Wait reason) {
  for (const StreamId other : all()) {
    if (other != stream) device_.wait(stream, *device_.record(other, false), reason);
  }
}

void ComputeStreams::follow(const Event& event, Wait reason) {
  for (const StreamId stream : all()) device_.wait(stream, event, reason);
}

void ComputeStreams::join() {
  for (const StreamId stream : all()) precede(stream, Wait::stream_for_stream);
}

}  // namespace lowtide::device
