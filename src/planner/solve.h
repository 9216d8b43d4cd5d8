#pragma once

#include <optional>

#include "lowtide/planner.h"
#include "planner/problem.h"

namespace lowtide::planner {

// Plans a valid graph without loops. Fills in the plan, its bounds, `moves` and `unmet`; `fits` is the search's view.
// With `or_smallest` unset, a miss leaves the plan empty.
[[nodiscard]] PlanResult solve(const Problem& problem, const PlanOptions& options, bool or_smallest = true);

// The same for a valid graph with loops.
[[nodiscard]] PlanResult solve_with_loops(const Graph& graph, const PlanOptions& options);

// Throws std::invalid_argument for options that make no sense.
void check(const PlanOptions& options);

}  // namespace lowtide::planner
