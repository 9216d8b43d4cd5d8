#include "planner/loop.h"

#include <gmock/gmock.h>

#include <span>

#include "planner/sample_graphs.h"

namespace lowtide {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// Follows the recursion in loop.h, trip by trip.
struct Walk {
  const LoopCosts& costs;
  const TripOption& option;
  std::int64_t peak_bytes = 0;
  double seconds = 0;

  void run(std::int64_t trips, std::span<const std::int64_t> segments, std::int64_t held) {
    seconds += static_cast<double>(trips) * costs.forward_seconds;
    if (segments.empty()) {
      seconds += static_cast<double>(trips) * option.backward_seconds;
      peak_bytes = std::max(peak_bytes, held + trips * option.saved_bytes + option.working_bytes);
      return;
    }
    for (std::int64_t done = 0; done < trips; done += segments[0]) {
      held += costs.carry_bytes;
      run(std::min(segments[0], trips - done), segments.subspan(1), held);
    }
  }
};

// A matmul, a cheap activation and a matmul, then their backward ops.
Loop feed_forward_loop(std::int64_t trips) {
  Graph body;
  body.values.push_back({.bytes = 10, .pinned = true});
  const ValueId wide = add_op(body, 4, {0}, 40);
  const ValueId active = add_op(body, 1, {wide}, 40);
  add_op(body, 4, {active}, 10);
  body.backward = 3;
  const ValueId inner = add_op(body, 8, {active, add_op(body, 0, {}, 10, true)}, 40);
  body.results = {add_op(body, 8, {0, wide, inner}, 10)};
  return {std::make_shared<Graph>(std::move(body)), trips, {0}};
}

TEST(Levels, CostsMatchAWalkOverEveryTrip) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const std::int64_t carry = 1 + dice.below(10);
    const std::int64_t saved = carry + dice.below(100);
    const LoopCosts costs{1 + dice.below(300), carry, 1, {{saved, 5, 2}, {carry, saved, 3}}};
    const std::int64_t budget = dice.below(costs.trips * saved) >> dice.below(6);
    const LoopLevels levels = plan_levels(costs, budget);
    Walk walk{costs, costs.options[levels.option]};
    walk.run(costs.trips, levels.segments, 0);
    ASSERT_EQ(walk.seconds, levels.seconds);
    ASSERT_LE(walk.peak_bytes, levels.peak_bytes);
    ASSERT_GE(walk.peak_bytes + std::ssize(levels.segments) * carry, levels.peak_bytes);
    // Nothing with one level is both faster and within the budget.
    for (std::int64_t segment = 1; segment < costs.trips; ++segment) {
      const std::int64_t peak = (costs.trips + segment - 1) / segment * carry + segment * saved + 5;
      ASSERT_TRUE(peak > budget || (levels.fits && levels.seconds <= 4.0 * static_cast<double>(costs.trips)));
    }
  }
}

TEST(Levels, NestsAsDeepAsTheBudgetDemands) {
  const LoopCosts costs{1'000'000, 1, 1, {{1, 0, 1}}};
  EXPECT_THAT(plan_levels(costs, 1'000'000).segments, IsEmpty());
  EXPECT_THAT(plan_levels(costs, 2000).segments, ElementsAre(1000));
  EXPECT_THAT(plan_levels(costs, 300).segments, ElementsAre(10'000, 100));
  EXPECT_FALSE(plan_levels(costs, 10).fits);
  EXPECT_THROW(static_cast<void>(plan_levels({0, 1, 1, {{}}}, 1)), std::invalid_argument);
}

TEST(Loops, RecomputesTheCheapValueFirst) {
  const Loop loop = feed_forward_loop(97);
  EXPECT_THAT(plan_loop(loop, {10'000}).kept, ElementsAre(1, 2));
  EXPECT_THAT(plan_loop(loop, {6000}).kept, ElementsAre(1));
  EXPECT_THAT(plan_loop(loop, {2000}).kept, IsEmpty());
  EXPECT_THAT(plan_loop(loop, {2000}).levels.segments, IsEmpty());
  EXPECT_EQ(plan_loop(loop, {600}).levels.segments.size(), 1);
}

TEST(Loops, ShareTheBudgetWithTheOpsAroundThem) {
  Graph graph;
  const ValueId early = add_op(graph, 1, {}, 3000);
  const ValueId out = add_op(graph, 0, {add_op(graph, 1, {early}, 10)}, 10);
  const ValueId gradient = add_op(graph, 0, {add_op(graph, 1, {out}, 10)}, 10);
  add_op(graph, 1, {early, gradient}, 10);
  graph.ops[2].loop = feed_forward_loop(50);
  graph.ops[2].loop->reverse = 4;
  // Remaking the large value lets the loop keep everything.
  const PlanResult roomy = plan(graph, {5000, Order::fixed});
  EXPECT_EQ(roomy.seconds, roomy.plain_seconds + 1);
  const std::vector<FrontierPoint> points = frontier(graph, {.order = Order::fixed}, 4);
  EXPECT_EQ(points.back().result.peak_bytes, 3020);
}

TEST(Loops, Nest) {
  Graph body;
  body.values.push_back({.bytes = 10, .pinned = true});
  const ValueId out = add_op(body, 0, {0}, 10);
  body.results = {add_op(body, 0, {out}, 10)};
  body.backward = 1;
  body.ops[0].loop = feed_forward_loop(30);
  body.ops[0].loop->reverse = 1;
  Graph graph;
  graph.ops.push_back({.loop = Loop{std::make_shared<Graph>(std::move(body)), 1000, {0}}});
  const std::int64_t plain = simulate_plain(graph).peak_bytes;
  double seconds = 0;
  for (const std::int64_t budget : {plain, plain / 2, plain / 50, plain / 1000}) {
    const PlanResult result = plan(graph, {budget});
    EXPECT_TRUE(result.fits) << budget;
    EXPECT_GT(result.seconds, seconds);
    seconds = result.seconds;
  }
}

TEST(Loops, AgreeWithTheSimulatorOnRandomBodies) {
  for (unsigned seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Graph body = rich_graph(dice, 4 + dice.below(10), seed % 4 == 0);
    body.tiers.clear();
    body.backward = 1 + dice.below(body.ops.size() - 1);
    Graph graph;
    graph.ops.push_back({.loop = Loop{std::make_shared<Graph>(std::move(body)), 1 + dice.below(50), {0}}});
    const LoopResult result =
        plan_loop(*graph.ops[0].loop, {simulate_plain(graph).peak_bytes >> dice.below(5), Order::free, 0.02});
    const Simulation simulation =
        simulate(graph, {plain_plan(graph).steps, {{0, result.levels.segments, result.body}}});
    ASSERT_EQ(simulation.peak_bytes, result.levels.peak_bytes);
    ASSERT_EQ(simulation.seconds, result.levels.seconds);
  }
}

}  // namespace
}  // namespace lowtide
