#include "graph/order.h"

#include <algorithm>

namespace lowtide {

std::optional<OpId> find_backward(const Graph& graph) {
  if (graph.backward) return graph.backward;
  const auto is_gradient = [&](ValueId value) { return graph.values[value].kind == "gradient"; };
  const auto first =
      std::ranges::find_if(graph.ops, [&](const Op& op) { return std::ranges::any_of(op.outputs, is_gradient); });
  return first == graph.ops.end() ? std::nullopt : std::optional<OpId>(first - graph.ops.begin());
}

bool keeps_listed_order(const Plan& plan) {
  OpId next = 0;
  for (const PlanStep& step : plan.steps) {
    if (step.kind != PlanStep::Kind::run || step.id < next) continue;
    if (step.id != next++) return false;
  }
  return true;
}

}  // namespace lowtide
