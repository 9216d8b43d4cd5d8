#pragma once

#include <random>

#include "lowtide/graph.h"
#include "lowtide/simulator.h"

namespace lowtide {

// The standard distributions differ between libraries, and these graphs must not.
class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}
  int below(std::size_t count) { return static_cast<int>(engine_() % count); }
  bool one_in(int count) { return below(count) == 0; }

 private:
  std::mt19937 engine_;
};

inline ValueId add_op(Graph& graph, double seconds, std::vector<ValueId> inputs, std::int64_t bytes,
                      bool once = false) {
  const auto value = static_cast<ValueId>(graph.values.size());
  graph.values.push_back({.bytes = bytes});
  graph.ops.push_back({.seconds = seconds, .inputs = std::move(inputs), .outputs = {value}, .once = once});
  return value;
}

inline Simulation simulate_plain(const Graph& graph) { return simulate(graph, plain_plan(graph)); }

// With several outputs, workspace, ops that run once, a pinned value and results.
inline Graph random_graph(Dice& dice, int ops) {
  Graph graph;
  graph.values.push_back({.bytes = dice.below(5), .pinned = true});
  for (int index = 0; index < ops; ++index) {
    Op op{.seconds = static_cast<double>(dice.below(10)),
          .workspace_bytes = dice.one_in(4) ? dice.below(12) : 0,
          .once = dice.one_in(8)};
    const auto made = static_cast<ValueId>(graph.values.size());
    if (!dice.one_in(5)) op.inputs.push_back(made - 1);
    for (int count = dice.below(3); count > 0; --count) op.inputs.push_back(dice.below(made));
    for (int count = dice.one_in(6) ? 2 : 1; count > 0; --count) {
      op.outputs.push_back(static_cast<ValueId>(graph.values.size()));
      graph.values.push_back({.bytes = 1 + dice.below(9)});
    }
    graph.ops.push_back(std::move(op));
  }
  if (dice.one_in(2)) graph.results.push_back(dice.below(graph.values.size()));
  return graph;
}

// Adds views, holds, empty and pinned outputs and tiers to a random graph, and perhaps placements.
inline Graph rich_graph(Dice& dice, int ops, bool placements) {
  Graph graph = random_graph(dice, ops);
  for (OpId op = 0; op < ops; ++op) {
    for (const ValueId id : graph.ops[op].outputs) {
      Value& value = graph.values[id];
      if (dice.one_in(6)) {
        value.view_of = dice.one_in(4) ? dice.below(id) : id - 1;
      } else if (dice.one_in(16)) {
        value.pinned = dice.one_in(2);
        value.bytes = value.pinned ? value.bytes : 0;
      }
      while (dice.one_in(8)) {
        const OpId first = op + dice.below(ops - op);
        value.holds.push_back({first, std::min(ops - 1, first + dice.below(4))});
      }
      if (placements && dice.one_in(3)) value.placement = static_cast<Placement>(dice.below(3));
    }
  }
  for (int count = dice.below(3); count > 0; --count) {
    graph.tiers.push_back(
        {"tier", dice.below(40), 0.5 + dice.below(4), 0.5 + dice.below(4), 0.5 * dice.below(2), 0.25});
  }
  return graph;
}

// A chain whose backward ops each read the input of their forward op. Value i is the output of layer i.
inline Graph training_chain(int layers, std::int64_t bytes = 100) {
  Graph graph;
  ValueId last = add_op(graph, 1, {}, bytes);
  for (int layer = 1; layer < layers; ++layer) last = add_op(graph, 1, {last}, bytes);
  graph.backward = layers;
  for (int layer = layers - 1; layer > 0; --layer) last = add_op(graph, 2, {last, layer - 1}, bytes, true);
  graph.results = {last};
  return graph;
}

}  // namespace lowtide
