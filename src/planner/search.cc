#include "planner/search.h"

#include <algorithm>
#include <limits>

#include "planner/annealer.h"

namespace lowtide::planner {
namespace {

constexpr std::int64_t kNoBudget = 2 * kMaxTotalBytes;

Sequence tidied(const Problem& problem, const Sequence& sequence, std::int64_t budget_bytes, std::int64_t work) {
  Schedule schedule(problem, sequence, budget_bytes);
  Links links(schedule);
  Random random;
  Moves(schedule, links, random).tidy(links, work);
  return schedule.sequence();
}

void search(Annealer& annealer, Order order, std::int64_t work) {
  const std::int64_t end = annealer.schedule().work() + work;
  if (order == Order::free) annealer.reorder(work / 8);
  // Where the first way down ends over the budget, a short search tells whether the rest is worth spending.
  if (!annealer.reach(work / 4)) {
    annealer.anneal(work / 4);
    if (!annealer.best()) return;
  }
  annealer.anneal(std::max(work / 8, end - annealer.schedule().work()));
}

}  // namespace

Sequence starting_sequence(const Problem& problem) {
  Sequence sequence;
  for (const OpId op : problem.listed_order()) sequence.push_back({op});
  if (problem.turn == kNone) return sequence;
  Schedule schedule(problem, sequence, kNoBudget);
  const Links links(schedule);
  Random random;
  Moves(schedule, links, random).place_fixed_values();
  return schedule.sequence();
}

std::optional<Sequence> fastest_within(const Problem& problem, const Sequence& start, std::int64_t budget_bytes,
                                       double enough_seconds, std::int64_t work, Effort& effort) {
  // A small graph settles long before its work is spent, and gains more from fresh starts.
  const int attempts = std::clamp(300 / problem.op_count(), 1, 4);
  std::optional<Sequence> best;
  double best_seconds = std::numeric_limits<double>::infinity();
  for (int attempt = 0; attempt < attempts; ++attempt) {
    Annealer annealer(problem, start, budget_bytes, enough_seconds, effort, attempt);
    search(annealer, problem.order, work / attempts);
    if (annealer.best_seconds() < best_seconds) {
      best = std::move(annealer.best());
      best_seconds = annealer.best_seconds();
    }
    if (annealer.done()) break;
  }
  if (best) best = tidied(problem, *best, budget_bytes, work / 16);
  return best;
}

Sequence smallest(const Problem& problem, const Sequence& start, std::int64_t floor_bytes, std::int64_t work,
                  Effort& effort) {
  constexpr int kRounds = 6;
  // At the very floor, reruns can grow with the square of the depth. Nobody wants the last bytes at that cost.
  constexpr double kMostSlowdown = 4;
  Sequence best = start;
  std::int64_t reached = Schedule(problem, start, kNoBudget).peak_bytes();
  std::int64_t failed = floor_bytes - 1;
  for (int round = 0; round < kRounds && reached > failed + 1 && !effort.stopped(); ++round) {
    const std::int64_t target = failed + 1 + (round == 0 ? 0 : (reached - failed - 1) / (round == 1 ? 8 : 2));
    // A sequence that has used up its time on a lower target is a dead end, so each round starts afresh.
    Annealer annealer(problem, start, target, std::numeric_limits<double>::max(), effort, round);
    annealer.limit_extra_seconds(annealer.schedule().extra_seconds() + (kMostSlowdown - 1) * problem.plain_seconds);
    if (problem.order == Order::free) annealer.reorder(work / kRounds / 4);
    if (!annealer.reach(work / kRounds)) annealer.anneal(work / kRounds / 2);
    if (!annealer.schedule().fits()) failed = target;
    if (const std::int64_t peak = annealer.schedule().peak_bytes(); peak < reached) {
      best = annealer.schedule().sequence();
      reached = peak;
      failed = std::min(failed, reached - 1);
    }
  }
  return best;
}

}  // namespace lowtide::planner
