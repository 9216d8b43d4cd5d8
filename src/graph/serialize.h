#pragma once

#include <iosfwd>
#include <string>

#include "lowtide/graph.h"
#include "lowtide/plan.h"

namespace lowtide {

// The text of a graph or plan file: one JSON object.
[[nodiscard]] std::string to_json(const Graph& graph);
[[nodiscard]] std::string to_json(const Plan& plan);

// Both throw std::invalid_argument, with the place. The graph is validated; a plan is checked by simulate().
[[nodiscard]] Graph read_graph(std::istream& in);
[[nodiscard]] Plan read_plan(std::istream& in);

}  // namespace lowtide
