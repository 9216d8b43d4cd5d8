#pragma once

#include "lowtide/plan.h"
#include "planner/schedule.h"

namespace lowtide::planner {

// Turns the search's sequence into a plan: starts each write where its value is made, and remakes stale views.
[[nodiscard]] Plan emit(const Problem& problem, const Sequence& sequence);

}  // namespace lowtide::planner
