#pragma once

#include <cstdint>
#include <optional>

#include "lowtide/graph.h"

namespace lowtide {

struct SizedGraph {
  std::int64_t size = 0;  // Of the batch.
  Graph graph;
};

// Whether the two have the same ops and values, and some value is larger at the larger size.
[[nodiscard]] bool can_scale(const SizedGraph& a, const SizedGraph& b);

// The step at another size. Each figure follows a line through its two samples or, if it grows faster than the size
// does, a power of the size. Empty if the bytes would pass what a graph may have.
[[nodiscard]] std::optional<Graph> scale_graph(const SizedGraph& a, const SizedGraph& b, std::int64_t size);

}  // namespace lowtide
