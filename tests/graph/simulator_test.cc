#include "lowtide/simulator.h"

#include <gmock/gmock.h>

#include "planner/sample_graphs.h"

namespace lowtide {
namespace {

using Kind = PlanStep::Kind;
using testing::ElementsAre;

Plan runs(std::initializer_list<OpId> ops) {
  Plan plan;
  for (const OpId op : ops) plan.steps.push_back({Kind::run, op});
  return plan;
}

std::vector<std::int64_t> live_bytes(const Graph& graph, const Plan& plan) {
  std::vector<std::int64_t> bytes;
  for (const SimulatedStep& step : simulate(graph, plan).steps) bytes.push_back(step.live_bytes);
  return bytes;
}

void expect_refusal(const Graph& graph, const Plan& plan, const std::string& message) {
  EXPECT_THAT([&] { return simulate(graph, plan); },
              testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(message)));
}

// A chain of four ops, whose last one also reads the first value. Each digit of a total shows one value.
Graph skip_graph() {
  Graph graph;
  add_op(graph, 1, {}, 1000);
  add_op(graph, 2, {0}, 100);
  add_op(graph, 3, {1}, 10);
  add_op(graph, 4, {0, 2}, 1);
  return graph;
}

TEST(Simulator, BindsAReadToTheLatestRun) {
  const Graph graph = skip_graph();
  EXPECT_THAT(live_bytes(graph, runs({0, 1, 2, 3})), ElementsAre(1000, 1100, 1110, 1011));
  EXPECT_THAT(live_bytes(graph, runs({0, 1, 2, 0, 3})), ElementsAre(1000, 1100, 110, 1010, 1011));
  const Simulation simulation = simulate(graph, runs({0, 1, 2, 0, 3}));
  EXPECT_EQ(simulation.seconds, 11);
  EXPECT_EQ(simulation.rerun_seconds, 1);
  EXPECT_THAT(alive_at(graph, simulation, simulation.peak_step), ElementsAre(0, 1));
}

TEST(Simulator, CountsPinnedValuesResultsAndWorkspace) {
  Graph graph = skip_graph();
  graph.values[2].pinned = true;
  graph.results = {1};
  graph.ops[1].workspace_bytes = 50'000;
  EXPECT_THAT(live_bytes(graph, plain_plan(graph)), ElementsAre(1010, 51'110, 1110, 1111));
}

TEST(Simulator, AHoldKeepsItsOwnCopy) {
  Graph graph = skip_graph();
  graph.values[0].holds = {{1, 3}};
  EXPECT_THAT(live_bytes(graph, runs({0, 1, 2, 0, 3})), ElementsAre(1000, 1100, 1110, 2010, 2011));
}

TEST(Simulator, AViewKeepsTheCopyThatItWasMadeFrom) {
  Graph graph = skip_graph();
  graph.values[1].view_of = 0;
  EXPECT_THAT(live_bytes(graph, runs({0, 1, 0, 2, 3})), ElementsAre(1000, 1000, 2000, 2010, 1011));
}

TEST(Simulator, HoldsMemoryWhileCopiesAreInFlightAndReportsStalls) {
  Graph graph = skip_graph();
  graph.tiers = {{"disk", 1000, 250, 500, 0.5, 0}};
  Plan plan{{{Kind::run, 0}, {Kind::offload, 0}, {Kind::run, 1}, {Kind::run, 2}, {Kind::prefetch, 0}, {Kind::run, 3}}};
  EXPECT_THAT(live_bytes(graph, plan), ElementsAre(1000, 1000, 1100, 110, 1010, 1011));
  const Simulation simulation = simulate(graph, plan);
  EXPECT_EQ(simulation.steps[3].stall_seconds, 2.5);
  EXPECT_EQ(simulation.steps[5].stall_seconds, 2);
  EXPECT_EQ(simulation.seconds, 14.5);
  plan.steps[1].until = 3;
  EXPECT_EQ(live_bytes(graph, plan)[3], 1110);
  EXPECT_EQ(simulate(graph, plan).stall_seconds, 2);
  graph.tiers[0].capacity_bytes = 999;
  expect_refusal(graph, plan, "steps[1]: tier 0 would hold 1000 bytes");
}

TEST(Simulator, QueuesCopiesOnALink) {
  Graph graph = skip_graph();
  graph.tiers = {{"disk", 2000, 100, 100}};
  const Plan plan{
      {{Kind::run, 0}, {Kind::offload, 0}, {Kind::run, 1}, {Kind::offload, 1}, {Kind::run, 2}, {Kind::run, 3}}};
  const Simulation simulation = simulate(graph, plan);
  EXPECT_EQ(simulation.steps[3].start_seconds, 11);
  EXPECT_EQ(simulation.seconds, 16);
  graph.tiers[0] = {"disk", 2000, 1e9, 1e9, 0, 0, 0.01};
  EXPECT_NEAR(simulate(graph, plan).seconds, simulate(graph, runs({0, 1, 2, 3})).seconds + 11, 1e-3);
}

TEST(Simulator, RefusesBadPlans) {
  Graph graph = skip_graph();
  expect_refusal(graph, runs({0, 1, 2}), "ops[3] never runs");
  expect_refusal(graph, runs({0, 2, 1, 3}), "steps[1]: values[1] is read before it is made");
  expect_refusal(graph, runs({0, 7}), "steps[1]: there is no op 7");
  Plan plan = runs({0, 1, 2, 3});
  plan.steps.push_back({Kind::prefetch, 0});
  expect_refusal(graph, plan, "steps[4]: there is no tier 0");
  graph.tiers = {{"disk", 1000, 1, 1}};
  expect_refusal(graph, plan, "has not been offloaded");
  graph.ops[0].once = graph.ops[1].once = true;
  expect_refusal(graph, runs({0, 1, 2, 0, 3}), "steps[3]: ops[0] must not be rerun");
  graph.ops[1].inputs.clear();
  expect_refusal(graph, runs({1, 0, 2, 3}), "steps[1]: ops[0] must run before ops[1]");
}

}  // namespace
}  // namespace lowtide
