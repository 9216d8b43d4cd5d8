#pragma once

#include <cstdint>
#include <vector>

#include "lowtide/graph.h"
#include "lowtide/plan.h"

namespace lowtide {

// One stay of a value in memory, by indices into Plan::steps, both included.
struct Lifetime {
  ValueId value = 0;
  std::int32_t first_step = 0;
  std::int32_t last_step = 0;
};

struct SimulatedStep {
  double start_seconds = 0;  // For a copy, when it is on the link.
  double end_seconds = 0;
  double stall_seconds = 0;  // How long compute waited for copies before this step.
  std::int64_t live_bytes = 0;
};

struct Simulation {
  std::int64_t peak_bytes = 0;
  std::int32_t peak_step = 0;
  double seconds = 0;  // The whole step, reruns and stalls included.
  double rerun_seconds = 0;
  double stall_seconds = 0;
  std::vector<SimulatedStep> steps;
  std::vector<Lifetime> lifetimes;  // Of all values but pinned ones and views, in the order in which they start.
};

// Plays a plan. A copy is queued on its link when compute reaches its step. Compute waits for a prefetch before the
// first step that reads it, and for an offload at the end of the value's stay, so memory does not depend on timing.
// Throws std::invalid_argument, with the step, for one that is not valid for the graph.
[[nodiscard]] Simulation simulate(const Graph& graph, const Plan& plan);

// The values in memory during a step, pinned ones and views aside, largest first.
[[nodiscard]] std::vector<ValueId> alive_at(const Graph& graph, const Simulation& simulation, std::int32_t step);

// Every op once, in the listed order.
[[nodiscard]] Plan plain_plan(const Graph& graph);

}  // namespace lowtide
