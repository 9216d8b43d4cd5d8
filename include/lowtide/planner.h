#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>
#include <vector>

#include "lowtide/graph.h"
#include "lowtide/plan.h"

namespace lowtide {

enum class Order : std::uint8_t { fixed, free };

struct PlanOptions {
  std::int64_t budget_bytes = 0;  // Covers pinned values and workspace too.
  Order order = Order::free;
  double effort = 1;                        // Scales the number of moves that the search may make.
  const std::atomic<bool>* stop = nullptr;  // Set by another thread to end the search early.
};

// Why the search ended.
enum class Ending : std::uint8_t {
  optimal,       // The plan's time meets the lower bound.
  effort_spent,  // It made all its moves.
  below_floor,   // The budget is under `floor_bytes`, so no plan can fit.
  stopped,       // PlanOptions::stop was set.
};

[[nodiscard]] std::string_view to_string(Ending ending);

struct PlanResult {
  Plan plan;  // The fastest found within the budget or, when none fits, the one with the lowest peak.
  bool fits = false;
  std::int64_t peak_bytes = 0;
  double seconds = 0;
  double plain_seconds = 0;        // Of every op run once.
  double lower_bound_seconds = 0;  // No plan that fits, in the order asked for, is faster.
  std::int64_t floor_bytes = 0;    // No plan in the order asked for has a lower peak.
  Ending ending = Ending::effort_spent;
  std::int64_t moves = 0;
  OpId peak_op = 0;                    // The op that runs at the peak or, if that is a copy, next.
  std::vector<ValueId> alive_at_peak;  // Largest first, without the pinned ones.
  std::vector<ValueId> unmet;          // Values whose placement cannot be had, such as `remat` from a `once` op.
};

// Deterministic: the same graph and options give the same plan on every machine.
[[nodiscard]] PlanResult plan(const Graph& graph, const PlanOptions& options);

struct FrontierPoint {
  std::int64_t budget_bytes = 0;
  PlanResult result;
};

// Plans for up to `points` budgets, evenly spaced from the plain peak down to the lowest peak found. Down the list,
// peaks never rise and times never fall. `options.budget_bytes` is not used.
[[nodiscard]] std::vector<FrontierPoint> frontier(const Graph& graph, const PlanOptions& options, int points = 10);

}  // namespace lowtide
