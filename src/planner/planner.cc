#include "lowtide/planner.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "lowtide/simulator.h"
#include "planner/emit.h"
#include "planner/search.h"
#include "planner/tune.h"

namespace lowtide {

using namespace planner;

std::string_view to_string(Ending ending) {
  switch (ending) {
    case Ending::optimal:
      return "optimal";
    case Ending::effort_spent:
      return "effort_spent";
    case Ending::below_floor:
      return "below_floor";
    default:
      return "stopped";
  }
}

PlanResult plan(const Graph& graph, const PlanOptions& options) {
  graph.validate();
  const Problem problem(graph, options.order);
  PlanResult result{
      .plain_seconds = problem.plain_seconds, .lower_bound_seconds = problem.plain_seconds, .unmet = problem.unmet};
  for (OpId op = 0; op < problem.op_count(); ++op) {
    std::int64_t bytes = problem.pinned_bytes + problem.ops[op].output_bytes + problem.ops[op].workspace_bytes;
    for (const ValueId value : problem.reads[op]) bytes += problem.values[value].bytes;
    result.floor_bytes = std::max(result.floor_bytes, bytes);
  }
  const auto ops = static_cast<double>(graph.ops.size());
  Effort effort{static_cast<std::int64_t>(options.effort * std::min(1e9, 2e4 * ops * ops)), options.stop};
  const Sequence start = starting_sequence(problem);
  std::optional<Sequence> best;
  const std::int64_t budget = std::min(options.budget_bytes, 2 * kMaxTotalBytes);
  if (graph.ops.empty()) best = start;
  if (!best && budget >= result.floor_bytes) best = fastest_within(problem, start, budget, 0, effort);
  result.plan = emit(problem, best ? *best : smallest(problem, start, result.floor_bytes, effort));
  const Simulation simulation = simulate(graph, result.plan);
  result.peak_bytes = simulation.peak_bytes;
  result.seconds = simulation.seconds;
  result.fits = result.peak_bytes <= budget;
  result.moves = effort.moves;
  result.alive_at_peak = alive_at(graph, simulation, simulation.peak_step);
  if (!graph.ops.empty())
    result.peak_op = result.plan.steps[simulation.peak_step].kind == PlanStep::Kind::run
                         ? result.plan.steps[simulation.peak_step].id
                         : 0;
  return result;
}

}  // namespace lowtide
