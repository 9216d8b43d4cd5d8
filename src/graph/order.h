#pragma once

#include <optional>

#include "lowtide/graph.h"
#include "lowtide/plan.h"

namespace lowtide {

// Graph::backward or, without it, the first op that makes a value of the kind "gradient".
[[nodiscard]] std::optional<OpId> find_backward(const Graph& graph);

// Whether the first runs come in the order in which the graph lists its ops.
[[nodiscard]] bool keeps_listed_order(const Plan& plan);

}  // namespace lowtide
