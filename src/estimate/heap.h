#pragma once

#include <cstdint>

#include "lowtide/graph.h"

namespace lowtide {

// How far resident memory rises above the live bytes when the graph's ops run in order under glibc's malloc, step
// after step. Freed tensors leave holes in the heap that later ones do not fit. lowtide's page pool has no such slack.
[[nodiscard]] std::int64_t malloc_slack_bytes(const Graph& graph);

}  // namespace lowtide
