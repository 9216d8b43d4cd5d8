#include "policy/schedule.h"

#include <gmock/gmock.h>
#include <rapidcheck.h>

#include "lowtide/simulator.h"

namespace lowtide {
namespace {

// Two blocks of a product (10 bytes), an activation (20) and a product (1), then their backward pass. Each op takes 1
// s.
Graph two_blocks() {
  Graph graph{.values = {{.bytes = 1, .pinned = true}}, .tiers = {{"disk", 100, 1000, 1000}}};
  const auto add = [&](const char* op, std::vector<ValueId> inputs, Value value) {
    graph.ops.push_back({op, 1, std::move(inputs), {static_cast<ValueId>(graph.values.size())}});
    graph.values.push_back(std::move(value));
    return graph.ops.back().outputs[0];
  };
  ValueId last = 0;
  for (const std::string block : {"b.0", "b.1"}) {
    last = add("aten::mm", {last}, {.bytes = 10, .name = "mlpwi", .module = block + ".up"});
    last = add("aten::gelu", {last}, {.bytes = 20, .module = block});
    last = add("aten::mm", {last}, {.bytes = 1, .module = block + ".down"});
  }
  for (ValueId saved = 5; saved >= 0; --saved) last = add("backward", {last, saved}, {.kind = "gradient"});
  return graph;
}

Simulation play(const Policy& policy) {
  const Graph graph = two_blocks();
  return simulate(graph, follow_placements(graph, place_values(graph, policy, {"b.0", "b.1"})));
}

TEST(Schedule, PresetsGiveThePeaksDerivedByHand) {
  // The pinned byte and both results are there in every case.
  EXPECT_EQ(play(policies::preset("none")).peak_bytes, 3 + 2 * 30);
  EXPECT_EQ(play(policies::preset("minimal")).peak_bytes, 3 + 10 + 30);
  EXPECT_EQ(play(policies::preset("full")).peak_bytes, 3 + 30);
  EXPECT_EQ(play(policies::preset("minimal_offloaded")).peak_bytes, 3 + 30);
}

TEST(Schedule, EachValueIsMadeAgainAtMostOnce) {
  EXPECT_EQ(play(policies::preset("none")).rerun_seconds, 0);
  EXPECT_EQ(play(policies::preset("minimal")).rerun_seconds, 2);
  EXPECT_EQ(play(policies::preset("minimal_offloaded")).rerun_seconds, 2);
  EXPECT_EQ(play(policies::preset("full")).rerun_seconds, 4);
}

TEST(Schedule, AnyPolicyOnAnyGraphGivesAValidPlan) {
  EXPECT_TRUE(rc::check([] {
    const int ops = *rc::gen::inRange(2, 30);
    Graph graph{.values = {{.pinned = true}}, .tiers = {{"disk", 1000, 5, 5}}, .backward = *rc::gen::inRange(1, ops)};
    for (int id = 0; id < ops; ++id) {
      const auto earlier = rc::gen::inRange<ValueId>(0, graph.values.size());
      Op op{.seconds = 1, .inputs = {*earlier, *earlier}, .once = *rc::gen::inRange(0, 5) == 0};
      for (int outputs = *rc::gen::inRange(0, 3); outputs > 0; --outputs) {
        op.outputs.push_back(graph.values.size());
        graph.values.push_back({.bytes = *rc::gen::inRange(1, 10), .module = std::to_string(id / 8)});
      }
      graph.ops.push_back(op);
    }
    const Policy policy([](const TensorInfo& tensor) { return static_cast<Placement>(tensor.bytes % 3); });
    const Simulation simulation = simulate(graph, follow_placements(graph, place_values(graph, policy, {"0", "2"})));
    RC_ASSERT(simulation.rerun_seconds <= *graph.backward);
  }));
}

}  // namespace
}  // namespace lowtide
