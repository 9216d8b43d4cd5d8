#pragma once

#include <vector>

#include "lowtide/graph.h"

namespace lowtide {

// The values that alone carry the forward pass on, such as a residual stream between two blocks. They stand in for the
// inputs of checkpointed regions.
[[nodiscard]] std::vector<ValueId> block_inputs(const Graph& graph);

}  // namespace lowtide
