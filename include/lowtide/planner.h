#pragma once

#include <atomic>
#include <cstdint>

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

struct PlanResult {
  Plan plan;  // The fastest found within the budget or, when none fits, the one with the lowest peak.
  bool fits = false;
  std::int64_t peak_bytes = 0;
  double seconds = 0;
};

// Deterministic: the same graph and options give the same plan on every machine.
[[nodiscard]] PlanResult plan(const Graph& graph, const PlanOptions& options);

}  // namespace lowtide
