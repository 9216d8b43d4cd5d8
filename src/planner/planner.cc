#include "lowtide/planner.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "lowtide/simulator.h"
#include "planner/solve.h"

namespace lowtide {
namespace {

void judge(PlanResult& result, const PlanOptions& options) {
  result.fits = result.peak_bytes <= options.budget_bytes;
  if (result.fits && std::abs(result.seconds - result.lower_bound_seconds) <= 1e-9 * result.seconds) {
    result.ending = Ending::optimal;
    result.lower_bound_seconds = result.seconds;
  } else if (options.stop != nullptr && *options.stop) {
    result.ending = Ending::stopped;
  } else {
    result.ending = options.budget_bytes < result.floor_bytes ? Ending::below_floor : Ending::effort_spent;
  }
}

// The figures come from the simulator, not from the search.
void measure(const Graph& graph, std::int64_t budget_bytes, PlanResult& result) {
  const Simulation simulation = simulate(graph, result.plan);
  if (result.fits && simulation.peak_bytes > budget_bytes) {
    throw std::logic_error("plan: the search and the simulator disagree about the peak; please report this graph");
  }
  result.peak_bytes = simulation.peak_bytes;
  result.seconds = simulation.seconds;
  result.alive_at_peak = alive_at(graph, simulation, simulation.peak_step);
  const std::vector<PlanStep>& steps = result.plan.steps;
  const auto run = std::find_if(steps.begin() + simulation.peak_step, steps.end(),
                                [](const PlanStep& step) { return step.kind == PlanStep::Kind::run; });
  if (!steps.empty()) result.peak_op = run != steps.end() ? run->id : static_cast<OpId>(graph.ops.size()) - 1;
}

}  // namespace

std::string_view to_string(Ending ending) {
  switch (ending) {
    case Ending::optimal:
      return "optimal";
    case Ending::effort_spent:
      return "effort_spent";
    case Ending::below_floor:
      return "below_floor";
    case Ending::stopped:
      break;
  }
  return "stopped";
}

PlanResult plan(const Graph& graph, const PlanOptions& options) {
  planner::check(options);
  graph.validate();
  const bool loops = std::ranges::any_of(graph.ops, [](const Op& op) { return op.loop.has_value(); });
  PlanResult result = loops ? planner::solve_with_loops(graph, options)
                            : planner::solve(planner::Problem(graph, options.order), options);
  measure(graph, options.budget_bytes, result);
  judge(result, options);
  return result;
}

std::vector<FrontierPoint> frontier(const Graph& graph, const PlanOptions& options, int points) {
  if (points < 2 || points > 1000) throw std::invalid_argument("frontier: points must lie between 2 and 1000");
  PlanOptions each = options;
  each.budget_bytes = 0;
  const std::int64_t lowest = plan(graph, each).peak_bytes;
  const std::int64_t highest = std::max(lowest, simulate(graph, plain_plan(graph)).peak_bytes);
  const std::int64_t span = highest - lowest;
  std::vector<FrontierPoint> found;
  for (std::int64_t left = points - 1; left >= 0; --left) {
    each.budget_bytes = lowest + span / (points - 1) * left + span % (points - 1) * left / (points - 1);
    if (found.empty() || each.budget_bytes < found.back().budget_bytes)
      found.push_back({each.budget_bytes, plan(graph, each)});
  }
  // Searches are noisy, so each budget takes the best of all the plans that fit it.
  std::vector<FrontierPoint> best = found;
  for (FrontierPoint& point : best) {
    PlanResult& result = point.result;
    const double bound = result.lower_bound_seconds;
    for (const FrontierPoint& other : found) {
      const PlanResult& rival = other.result;
      const bool better = std::tie(rival.seconds, rival.peak_bytes) < std::tie(result.seconds, result.peak_bytes);
      if (rival.peak_bytes <= point.budget_bytes && (better || result.peak_bytes > point.budget_bytes)) result = rival;
    }
    result.lower_bound_seconds = bound;
    each.budget_bytes = point.budget_bytes;
    judge(result, each);
  }
  return best;
}

}  // namespace lowtide
