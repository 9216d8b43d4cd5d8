#include <gtest/gtest.h>

#include <iostream>
#include <optional>
#include <queue>

#include "lowtide/planner.h"
#include "planner/sample_graphs.h"

namespace lowtide {
namespace {

std::uint32_t mask_of(const std::vector<ValueId>& values) {
  std::uint32_t mask = 0;
  for (const ValueId value : values) mask |= 1U << value;
  return mask;
}

// The least time of any plan within the budget: a shortest path over (ops that have run, values in memory).
std::optional<double> exhaustive_optimum(const Graph& graph, std::int64_t budget_bytes, Order order) {
  constexpr std::uint32_t kPinned = 1;
  const std::uint32_t all_ops = (1U << graph.ops.size()) - 1;
  std::uint32_t once = 0;
  for (std::size_t op = 0; op < graph.ops.size(); ++op) once |= graph.ops[op].once ? 1U << op : 0;
  using State = std::tuple<double, std::uint32_t, std::uint32_t>;  // Seconds of reruns, ops, values.
  std::priority_queue<State, std::vector<State>, std::greater<>> queue;
  std::vector<bool> seen(std::size_t{1} << (graph.ops.size() + graph.values.size()));
  for (queue.emplace(0, 0, kPinned); !queue.empty();) {
    const auto [seconds, ran, memory] = queue.top();
    queue.pop();
    const std::size_t state = std::size_t{memory} << graph.ops.size() | ran;
    if (seen[state]) continue;
    seen[state] = true;
    if (ran == all_ops && (mask_of(graph.results) & ~memory) == 0) return seconds + simulate_plain(graph).seconds;
    for (std::size_t value = 1; value < graph.values.size(); ++value) {
      if ((memory >> value & 1) != 0) queue.emplace(seconds, ran, memory & ~(1U << value));
    }
    for (std::size_t id = 0; id < graph.ops.size(); ++id) {
      const Op& op = graph.ops[id];
      const bool rerun = (ran >> id & 1) != 0;
      const std::uint32_t must_precede = ((1U << id) - 1) & (order == Order::fixed ? all_ops : op.once ? once : 0);
      if ((rerun && op.once) || (must_precede & ~ran) != 0 || (mask_of(op.inputs) & ~memory) != 0) continue;
      const std::uint32_t during = memory | mask_of(op.outputs);
      std::int64_t bytes = op.workspace_bytes;
      for (std::size_t value = 0; value < graph.values.size(); ++value)
        bytes += (during >> value & 1) * graph.values[value].bytes;
      if (bytes <= budget_bytes) queue.emplace(seconds + (rerun ? op.seconds : 0), ran | 1U << id, during);
    }
  }
  return {};
}

void compare_with_exhaustive_search(Order order, int cases) {
  int feasible = 0;
  int optimal = 0;
  int missed = 0;
  int with_reruns = 0;
  int optimal_with_reruns = 0;
  for (unsigned seed = 0; feasible < cases; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Graph graph = random_graph(dice, 5 + dice.below(5));
    const Simulation plain = simulate_plain(graph);
    // The plain schedule never fits.
    const std::int64_t budget = std::max<std::int64_t>(0, plain.peak_bytes - 1 - dice.below(1 + plain.peak_bytes / 3));
    const std::optional<double> optimum = exhaustive_optimum(graph, budget, order);
    if (!optimum && seed % 16 != 0) continue;
    const PlanResult result = plan(graph, {budget, order, optimum ? 0.25 : 0.02});
    ASSERT_TRUE(optimum || !result.fits);
    if (!optimum) continue;
    ASSERT_LE(result.floor_bytes, budget);
    ASSERT_LE(result.lower_bound_seconds, *optimum);
    ASSERT_TRUE(!result.fits || *optimum <= result.seconds);
    const bool best = result.fits && result.seconds == *optimum;
    ++feasible;
    optimal += static_cast<int>(best);
    missed += static_cast<int>(!result.fits);
    with_reruns += static_cast<int>(*optimum > plain.seconds);
    optimal_with_reruns += static_cast<int>(best && *optimum > plain.seconds);
  }
  std::cout << "optimal on " << optimal << " of " << feasible << " (" << optimal_with_reruns << " of the "
            << with_reruns << " that need reruns); no plan found for " << missed << "\n";
  EXPECT_GE(optimal, 0.95 * feasible);
  EXPECT_GE(optimal_with_reruns, 0.95 * with_reruns);
}

TEST(Oracle, FixedOrder) { compare_with_exhaustive_search(Order::fixed, 1000); }
TEST(Oracle, FreeOrder) { compare_with_exhaustive_search(Order::free, 1000); }

}  // namespace
}  // namespace lowtide
