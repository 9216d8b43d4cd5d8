#pragma once

// What a policy does to a step that is given as a graph, with no search.

#include <string>
#include <vector>

#include "lowtide/graph.h"
#include "lowtide/plan.h"
#include "lowtide/policy.h"

namespace lowtide {

// The placement of each value when `policy` governs each of the `blocks`, which are module paths. What is made outside
// the blocks, passes between them or cannot be made again is not recomputed. The graph must have a backward pass.
[[nodiscard]] std::vector<Placement> place_values(const Graph& graph, const Policy& policy,
                                                  const std::vector<std::string>& blocks);

// Runs the ops in order, and brings each value back just before the backward pass first needs it. Offloading goes to
// the graph's first tier, which it then needs.
[[nodiscard]] Plan follow_placements(const Graph& graph, const std::vector<Placement>& placements);

}  // namespace lowtide
