#pragma once

#include <cstdint>
#include <vector>

#include "lowtide/graph.h"
#include "lowtide/plan.h"
#include "lowtide/planner.h"

namespace lowtide {

// One way to differentiate one trip of a loop.
struct TripOption {
  std::int64_t saved_bytes = 0;    // Kept per trip until its backward pass. Includes the carry, if that is kept.
  std::int64_t working_bytes = 0;  // What the trip in progress takes beyond its saved bytes.
  double backward_seconds = 0;     // Includes what it recomputes.
};

struct LoopCosts {
  std::int64_t trips = 0;
  std::int64_t carry_bytes = 0;
  double forward_seconds = 0;  // Of one trip.
  // For example: keep every residual; keep the carry and the matmuls; keep the carry and rerun the whole trip.
  std::vector<TripOption> options;
};

// Nested checkpoints. With `segments` = {s, rest...}, n trips run as
//
//   run(n, {s, rest...}):  scan over n / s segments, each checkpoint(run(s, {rest...}));
//                          then, if n % s > 0, one more checkpoint(run(n % s, {rest...}))
//   run(n, {}):            scan over n trips, each saving what `option` saves
//
// so any trip count works. A checkpoint keeps only its incoming carry, and each level costs one more forward sweep.
struct LoopLevels {
  std::vector<std::int64_t> segments;  // Trips per segment, outermost first, falling. Empty for a single scan.
  int option = 0;                      // An index into LoopCosts::options.
  bool fits = false;
  std::int64_t held_bytes = 0;  // Between the forward and the backward sweep.
  std::int64_t peak_bytes = 0;
  double seconds = 0;  // Both sweeps.
};

// The fastest nesting within the budget or, when none fits, the one with the lowest peak. Among equally fast ones it
// prefers segments that leave no remainder, which need less code. Throws std::invalid_argument for bad costs.
[[nodiscard]] LoopLevels plan_levels(const LoopCosts& costs, std::int64_t budget_bytes);

struct LoopResult {
  LoopLevels levels;
  Plan body;                  // One trip, forward and backward, with its reruns.
  std::vector<ValueId> kept;  // The body's values that are kept per trip beside the carry. The rest are recomputed.
};

// Chooses the levels and what the body keeps together. The budget covers the loop alone: its checkpoints, saved values
// and one trip's working memory, without the body's pinned values other than the carry.
[[nodiscard]] LoopResult plan_loop(const Loop& loop, const PlanOptions& options);

}  // namespace lowtide
