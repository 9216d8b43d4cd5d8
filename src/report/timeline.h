#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lowtide/report.h"
#include "lowtide/simulator.h"

namespace lowtide {

enum class Lane : std::uint8_t { compute, recompute, offload, prefetch };

// The bytes of one kind that are in memory at each step of the plan.
struct Band {
  std::string name;
  std::vector<std::int64_t> bytes;
};

// A report's plan, played by the simulator and sorted for drawing.
struct Timeline {
  Simulation simulation;
  std::vector<Lane> lanes;  // For each step.
  std::vector<Band> bands;  // The steadiest first. At each step they add up to the live bytes and `outside_bytes`.
  std::int64_t outside_bytes = 0;  // What the report's peak counts and the graph does not, such as the interpreter.
};

// Throws std::invalid_argument if the plan is not valid for the graph.
[[nodiscard]] Timeline make_timeline(const Report& report);

// What a step works on: an op's name and the module of its output, or the name and module of the value that it copies.
struct StepLabel {
  std::string name;
  std::string module;
};
[[nodiscard]] StepLabel label_of(const Graph& graph, const PlanStep& step);

// A report of what the simulator predicts for a plan.
[[nodiscard]] Report report_of_plan(Graph graph, Plan plan);

}  // namespace lowtide
