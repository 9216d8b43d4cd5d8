#include "estimate/scaling.h"

#include <algorithm>
#include <cmath>

namespace lowtide {

bool can_scale(const SizedGraph& a, const SizedGraph& b) {
  const auto alike = [](const Op& x, const Op& y) {
    return x.name == y.name && x.inputs == y.inputs && x.outputs == y.outputs;
  };
  if (a.graph.values.size() != b.graph.values.size() || !std::ranges::equal(a.graph.ops, b.graph.ops, alike))
    return false;
  for (std::size_t i = 0; i < a.graph.values.size(); ++i) {
    const auto growth = static_cast<double>(a.graph.values[i].bytes - b.graph.values[i].bytes);
    if (growth * (a.size - b.size) > 0) return true;
  }
  return false;
}

std::optional<Graph> scale_graph(const SizedGraph& a, const SizedGraph& b, std::int64_t size) {
  const auto follow = [&](double at_a, double at_b) {
    const double power =
        at_a > 0 && at_b > 0 ? std::log(at_a / at_b) / std::log(static_cast<double>(a.size) / b.size) : 0;
    if (power > 1.001) return at_a * std::pow(static_cast<double>(size) / a.size, power);
    return std::max(at_a + (at_b - at_a) * (size - a.size) / (b.size - a.size), 0.0);
  };
  double total = 0;
  const auto follow_bytes = [&](std::int64_t& bytes, std::int64_t at_b) {
    const double scaled = std::min<double>(follow(bytes, at_b), kMaxTotalBytes);
    total += scaled;
    bytes = std::llround(scaled);
  };
  Graph graph = a.graph;
  for (std::size_t i = 0; i < graph.values.size(); ++i) follow_bytes(graph.values[i].bytes, b.graph.values[i].bytes);
  for (std::size_t i = 0; i < graph.ops.size(); ++i) {
    follow_bytes(graph.ops[i].workspace_bytes, b.graph.ops[i].workspace_bytes);
    graph.ops[i].seconds = follow(graph.ops[i].seconds, b.graph.ops[i].seconds);
  }
  if (total > kMaxTotalBytes / 1024.0) return std::nullopt;
  return graph;
}

}  // namespace lowtide
