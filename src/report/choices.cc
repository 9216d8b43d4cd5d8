#include "report/choices.h"

#include <algorithm>
#include <set>

#include "lowtide/bytes.h"
#include "lowtide/planner.h"
#include "policy/schedule.h"
#include "policy/support.h"
#include "report/table.h"

namespace lowtide {
namespace {

constexpr int frontier_points = 8;
constexpr double frontier_effort = 0.05;
constexpr double noticeable = 0.05;  // Of a step's time or of its peak.

// A graph does not list its blocks. They are the modules, up to their last number, of the ops that read a layer's
// input.
std::vector<std::string> blocks_of(const Graph& graph) {
  std::set<std::string> blocks;
  for (OpId id = 0; id < graph.backward.value_or(0); ++id) {
    const Op& op = graph.ops[id];
    const auto is_layer_input = [&](ValueId value) { return graph.values[value].name == layer_input_name; };
    if (op.outputs.empty() || std::ranges::none_of(op.inputs, is_layer_input)) continue;
    std::string block = graph.values[op.outputs[0]].module;
    while (!without_indices(block).ends_with('*') && block.find('.') != block.npos) block.resize(block.rfind('.'));
    if (without_indices(block).ends_with('*')) blocks.insert(block);
  }
  // In order, a path is followed by those inside it.
  std::vector<std::string> outermost;
  for (const std::string& block : blocks) {
    if (outermost.empty() || !block.starts_with(outermost.back() + ".")) outermost.push_back(block);
  }
  return outermost;
}

bool keeps_order(const Plan& plan, const Timeline& timeline) {
  OpId next = 0;
  for (std::size_t step = 0; step < plan.steps.size(); ++step) {
    if (timeline.lanes[step] == Lane::compute && plan.steps[step].id != next++) return false;
  }
  return true;
}

Choice play(const std::string& name, const Graph& graph, const Plan& plan, std::int64_t outside_bytes) {
  const Simulation simulation = simulate(graph, plan);
  return {name, simulation.peak_bytes + outside_bytes, simulation.seconds};
}

std::vector<Choice> play_presets(const Graph& graph, std::int64_t outside_bytes) {
  const std::vector<std::string> blocks = blocks_of(graph);
  std::vector<Choice> presets;
  if (blocks.empty()) return presets;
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
  for (const Choice& choice : choices.planned) {
    if (choice.peak_bytes > (1 - noticeable) * current.peak_bytes) continue;
    if (choice.seconds <= (1 + noticeable) * current.seconds) cheap = &choice;
    lowest = &choice;
  }
  if (cheap != nullptr) {
    advice.push_back("The step also fits in " + format_bytes(cheap->peak_bytes) + ", " + against(*cheap, current) +
                     ". Lower the budget, or spend the room on a larger batch.");
  }
  if (lowest == nullptr) {
    advice.emplace_back("A short search found no plan with a much lower peak. To need less, shrink the batch.");
  } else if (lowest != cheap) {
    advice.push_back("The lowest peak that a short search found is " + format_bytes(lowest->peak_bytes) + ", " +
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
  const PlanOptions options{.order = keeps_order(report.plan, timeline) ? Order::fixed : Order::free,
                            .effort = frontier_effort};
  for (int point = frontier_points; point > 0; --point) {
    PlanOptions tight = options;
    tight.budget_bytes = (choices.plain.peak_bytes - outside) / frontier_points * point;
    const PlanResult result = plan(report.graph, tight);
    choices.planned.push_back({"planner", result.peak_bytes + outside, result.seconds});
    if (!result.fits) break;
  }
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
