#pragma once

#include <cstdint>

#include "planner/problem.h"

namespace lowtide::planner {

// Both bounds look at one op's first run. Each value that is made before it and needed after it must then be in
// memory, in a tier, or remade later from such values. The cheapest way to do that is a minimum cut.

// No plan has a lower peak.
[[nodiscard]] std::int64_t floor_bytes(const Problem& problem);

// No plan within the budget adds less time to the plain schedule's.
[[nodiscard]] double least_extra_seconds(const Problem& problem, std::int64_t budget_bytes);

}  // namespace lowtide::planner
