#include "report/choices.h"

#include <algorithm>
#include <set>

#include "graph/order.h"
#include "lowtide/bytes.h"
#include "lowtide/planner.h"
#include "policy/schedule.h"
#include "policy/support.h"
#include "report/table.h"

namespace lowtide {
namespace {

constexpr int frontier_points = 8;
constexpr double frontier_effort = 0.05;
constexpr std::size_t most_ops_searched = 5000;  // Beyond this, even short searches take many seconds.
constexpr double noticeable = 0.05;              // Of a step's time or of its peak.

// A graph does not list its blocks. They are taken to be the modules' paths up to the first number that is not a
// stage's.
std::vector<std::string> blocks_of(const Graph& graph) {
  std::set<std::string> blocks;
  for (const Value& value : graph.values) {
    for (std::size_t end = 0; end < value.module.size();) {
      end = std::min(value.module.find('.', end + 1), value.module.size());
      const std::string pattern = without_indices(value.module.substr(0, end));
      if (!pattern.ends_with('*') || pattern.ends_with("stages.*")) continue;
      blocks.insert(value.module.substr(0, end));
      break;
    }
  }
  return {blocks.begin(), blocks.end()};
}

Choice play(const std::string& name, const Graph& graph, const Plan& plan, std::int64_t outside_bytes) {
  const Simulation simulation = simulate(graph, plan);
  return {name, simulation.peak_bytes + outside_bytes, simulation.seconds};
}

std::vector<Choice> play_presets(const Graph& graph, std::int64_t outside_bytes) {
  const std::vector<std::string> blocks = blocks_of(graph);
  std::vector<Choice> presets;
  if (blocks.empty() || !find_backward(graph)) return presets;
  Graph roomy = graph;  // A policy does not look at a tier's capacity.
  for (Tier& tier : roomy.tiers) tier.capacity_bytes = kMaxTotalBytes;
  std::vector<std::vector<Placement>> seen;
  for (const std::string& name : preset_names()) {
    const Policy policy = policies::preset(name);
    if (is_none(policy) || (policy.offloads() && graph.tiers.empty())) continue;
    std::vector<Placement> placements = place_values(graph, policy, blocks);
    if (std::ranges::find(seen, placements) != seen.end()) continue;
    presets.push_back(play(name, roomy, follow_placements(graph, placements), outside_bytes));
    seen.push_back(std::move(placements));
  }
  return presets;
}

std::vector<Choice> search_budgets(Graph graph, Order order, std::int64_t outside_bytes) {
  for (Value& value : graph.values) value.placement.reset();  // Other choices are not bound by this run's policy.
  std::vector<Choice> choices;
  for (const FrontierPoint& point : frontier(graph, {.order = order, .effort = frontier_effort}, frontier_points)) {
    choices.push_back({"planner", point.result.peak_bytes + outside_bytes, point.result.seconds});
  }
  return choices;
}

std::vector<Choice> recompute_blocks(const Graph& graph, std::int64_t outside_bytes) {
  const std::vector<std::string> blocks = blocks_of(graph);
  std::vector<Choice> choices;
  if (blocks.empty() || !find_backward(graph)) return choices;
  for (int point = 0; point <= frontier_points; ++point) {
    const std::vector<std::string> some(blocks.begin(), blocks.begin() + std::ssize(blocks) * point / frontier_points);
    const Plan plan = follow_placements(graph, place_values(graph, policies::nothing_saveable(), some));
    choices.push_back(play("blocks", graph, plan, outside_bytes));
  }
  return choices;
}

std::string against(const Choice& other, const Choice& current) {
  const double change = other.seconds - current.seconds;
  if (std::abs(change) < 0.005 * current.seconds || current.seconds == 0) return "in about the same time";
  return "in " + format_share(std::abs(change), current.seconds) + (change > 0 ? " more" : " less") + " time";
}

void advise_on_budget(const Choices& choices, std::vector<std::string>& advice) {
  const Choice& current = choices.current;
  if (choices.plain.seconds < (1 - noticeable / 5) * current.seconds) {
    advice.push_back("With " + format_bytes(choices.plain.peak_bytes) +
                     ", nothing is recomputed or offloaded, and the step runs " + against(choices.plain, current) +
                     ".");
  }
  const Choice* cheap = nullptr;
  const Choice* lowest = nullptr;
  std::vector<Choice> others = choices.planned;
  others.insert(others.end(), choices.presets.begin(), choices.presets.end());
  std::ranges::stable_sort(others, std::greater{}, &Choice::peak_bytes);
  for (const Choice& choice : others) {
    if (choice.peak_bytes > (1 - noticeable) * current.peak_bytes) continue;
    if (choice.seconds <= (1 + noticeable) * current.seconds) cheap = &choice;
    lowest = &choice;
  }
  if (cheap != nullptr) {
    advice.push_back("The step also fits in " + format_bytes(cheap->peak_bytes) + ", " + against(*cheap, current) +
                     ". Lower the budget, or spend the room on a larger batch.");
  }
  if (others.empty()) return;
  if (lowest == nullptr) {
    advice.emplace_back("None of the other plans tried has a much lower peak. To need less, shrink the batch.");
  } else if (lowest != cheap) {
    advice.push_back("The lowest peak of the plans tried is " + format_bytes(lowest->peak_bytes) + ", " +
                     against(*lowest, current) + ".");
  }
}

void advise_on_peak(const Report& report, const Timeline& timeline, std::vector<std::string>& advice) {
  const Graph& graph = report.graph;
  const std::int64_t peak = timeline.simulation.peak_bytes + timeline.outside_bytes;
  std::int64_t fixed = timeline.outside_bytes;
  for (const Value& value : graph.values) fixed += value.pinned && !value.view_of ? value.bytes : 0;
  if (fixed > peak / 2) {
    advice.push_back(format_share(fixed, peak) +
                     " of the peak stays in memory whatever the plan, as parameters and optimizer "
                     "state do. Lower precision, a smaller optimizer or sharding would shrink that.");
  }
  const PlanStep& step = report.plan.steps[timeline.simulation.peak_step];
  if (step.kind != PlanStep::Kind::run) return;
  const Op& op = graph.ops[step.id];
  std::set<ValueId> touched(op.inputs.begin(), op.inputs.end());
  touched.insert(op.outputs.begin(), op.outputs.end());
  std::int64_t own = op.workspace_bytes;
  for (const ValueId value : touched)
    own += graph.values[value].pinned || graph.values[value].view_of ? 0 : graph.values[value].bytes;
  if (own > (peak - fixed) / 2) {
    const auto [name, module] = label_of(graph, step);
    advice.push_back("At the peak, " + name + (module.empty() ? "" : " in " + module) + " alone needs " +
                     format_bytes(own) + ". No plan splits an op: a fused kernel or a smaller batch would help.");
  }
}

}  // namespace

Choices find_choices(const Report& report, const Timeline& timeline) {
  const std::int64_t outside = timeline.outside_bytes;
  Choices choices{.current = {"this step", timeline.simulation.peak_bytes + outside, timeline.simulation.seconds},
                  .plain = play("plain", report.graph, plain_plan(report.graph), outside),
                  .presets = play_presets(report.graph, outside)};
  choices.searched = report.graph.ops.size() <= most_ops_searched;
  const Order order = keeps_listed_order(report.plan) ? Order::fixed : Order::free;
  choices.planned =
      choices.searched ? search_budgets(report.graph, order, outside) : recompute_blocks(report.graph, outside);
  return choices;
}

std::vector<std::string> advise(const Report& report, const Timeline& timeline, const Choices& choices) {
  std::vector<std::string> advice;
  if (report.budget_bytes && report.peak_bytes > *report.budget_bytes) {
    advice.push_back("The peak is " + format_bytes(report.peak_bytes - *report.budget_bytes) + " over the budget.");
  }
  advise_on_budget(choices, advice);
  const double step_seconds = report.step_seconds.value_or(timeline.simulation.seconds);
  const double waited = report.wait_seconds.value_or(timeline.simulation.stall_seconds);
  if (waited > noticeable * step_seconds) {
    advice.push_back("Compute waits for transfers for " + format_share(waited, step_seconds) +
                     " of the step. Offload less, or to a faster place.");
  }
  const double recomputing = report.recompute_seconds.value_or(timeline.simulation.rerun_seconds);
  if (recomputing > 2 * noticeable * step_seconds && report.graph.tiers.empty()) {
    advice.push_back("Recomputing takes " + format_share(recomputing, step_seconds) +
                     " of the step. Offloading (offload_dir, in PyTorch on a CPU) may hide some of that.");
  }
  advise_on_peak(report, timeline, advice);
  return advice;
}

}  // namespace lowtide
