#include "planner/solve.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "planner/bound.h"
#include "planner/emit.h"
#include "planner/search.h"

namespace lowtide::planner {
namespace {

constexpr double kMaxEffort = 1e4;

// Small graphs need little. From a few hundred ops, it is about a second's worth, until each op needs a share.
std::int64_t work_for(const Problem& problem, double effort) {
  const auto ops = static_cast<double>(problem.ops.size());
  const double plateau = problem.order == Order::free ? 5.5e8 : 4.5e8;
  return static_cast<std::int64_t>(effort * std::max(std::min({plateau, 4e4 * ops * ops, 3e6 * ops}), 1.8e4 * ops));
}

// Each move is played against all the copies so far, so on a long graph the work may be spent before it fits.
std::optional<Sequence> fastest_by_reruns(const Problem& problem, const Sequence& start, std::int64_t budget_bytes,
                                          double enough_seconds, std::int64_t work, Effort& effort) {
  Problem rerunning = problem;
  bool differs = false;
  for (ValueFacts& value : rerunning.values) {
    if (value.can_remake && !value.must_leave) differs |= std::exchange(value.can_offload, false);
  }
  return differs ? fastest_within(rerunning, start, budget_bytes, enough_seconds, work, effort) : std::nullopt;
}

}  // namespace

void check(const PlanOptions& options) {
  if (options.budget_bytes < 0) {
    throw std::invalid_argument("plan: the budget is " + std::to_string(options.budget_bytes) +
                                " bytes; it cannot be negative");
  }
  if (!(options.effort > 0 && options.effort <= kMaxEffort)) {
    throw std::invalid_argument("plan: effort must be more than 0 and at most 10000");
  }
}

PlanResult solve(const Problem& problem, const PlanOptions& options, bool or_smallest) {
  const std::int64_t budget = std::min(options.budget_bytes, 2 * kMaxTotalBytes);
  PlanResult result{
      .plain_seconds = problem.plain_seconds, .floor_bytes = floor_bytes(problem), .unmet = problem.unmet};
  const bool possible = budget >= result.floor_bytes;
  const double least = possible ? least_extra_seconds(problem, budget) : 0;
  result.lower_bound_seconds = problem.plain_seconds + least;
  if (problem.ops.empty()) return result;

  const std::int64_t work = work_for(problem, options.effort);
  Effort effort{options.stop};
  const Sequence start = starting_sequence(problem);
  std::optional<Sequence> best;
  if (possible) best = fastest_within(problem, start, budget, least, work, effort);
  if (possible && !best) best = fastest_by_reruns(problem, start, budget, least, work, effort);
  result.fits = best.has_value();
  if (!best && or_smallest) {
    // This does not depend on the budget, so the peak that a refusal reports is one that a second call reaches.
    const Sequence lowest = smallest(problem, start, result.floor_bytes, work / 2, effort);
    const std::int64_t peak = Schedule(problem, lowest, budget).peak_bytes();
    result.fits = peak <= budget;
    best = fastest_within(problem, lowest, std::max(peak, budget), least, work / (result.fits ? 2 : 6), effort);
  }
  if (best) result.plan = emit(problem, *best);
  result.moves = effort.moves;
  return result;
}

}  // namespace lowtide::planner
