#pragma once

// The job of MaxText's estimator: one placement for each name, under checkpointing block by block.

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "lowtide/graph.h"
#include "lowtide/placement.h"
#include "lowtide/plan.h"

namespace lowtide {

using Placements = std::map<std::string, Placement>;

struct NameChoice {
  Placements placements;
  bool fits = false;  // In the tier and, where there is one, in the budget.
  std::int64_t peak_bytes = 0;
  double seconds = 0;
  Graph graph;  // In which an offloaded value takes memory only while an op uses it.
  Plan plan;
};

// Places the named values as given, keeps each block's input, and recomputes the rest. Offloading needs a tier; its
// copies overlap the pass that they belong to.
[[nodiscard]] NameChoice evaluate_names(const Graph& graph, const Placements& placements);

// The fastest choice within the budget for the names in the graph, or the smallest when none fits. A name whose values
// have a placement keeps it.
[[nodiscard]] NameChoice choose_names(const Graph& graph, std::int64_t budget_bytes);

// The largest size up to `most` whose peak is within the budget, or zero. The peak must not fall as the size grows.
// Asks for few peaks, and none far beyond the answer, since each costs a trace of the model.
[[nodiscard]] std::int64_t largest_size(const std::function<std::int64_t(std::int64_t)>& peak_bytes,
                                        std::int64_t budget_bytes, std::int64_t start, std::int64_t most);

}  // namespace lowtide
