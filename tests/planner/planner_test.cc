#include "lowtide/planner.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <map>

#include "planner/sample_graphs.h"

namespace lowtide {
namespace {

using Kind = PlanStep::Kind;
using testing::ElementsAre;

int count_steps(const Plan& plan, Kind kind, std::int32_t id) {
  return static_cast<int>(
      std::ranges::count_if(plan.steps, [&](const PlanStep& step) { return step.kind == kind && step.id == id; }));
}

bool keeps_order(const Plan& plan) {
  OpId next = 0;
  return std::ranges::all_of(
      plan.steps, [&](const PlanStep& step) { return step.kind != Kind::run || step.id < next || step.id == next++; });
}

// The fewest forward runs that hand over `count` values of a chain, last first, with `slots` to keep values in.
int binomial_runs(int count, int slots) {
  static std::map<std::pair<int, int>, int> known;
  if (count == 0) return 0;
  if (slots == 1) return count * (count + 1) / 2;
  int& best = known[{count, slots}];
  if (best != 0) return best;
  int runs = count * count;
  for (int first = 1; first <= count; ++first) {
    runs = std::min(runs, first + binomial_runs(count - first, slots - 1) + binomial_runs(first - 1, slots));
  }
  return best = runs;
}

TEST(Planner, LeavesAGraphThatFitsAlone) {
  const Graph graph = training_chain(10);
  const PlanResult result = plan(graph, {simulate_plain(graph).peak_bytes});
  EXPECT_EQ(result.plan.steps, plain_plan(graph).steps);
  EXPECT_EQ(result.ending, Ending::optimal);
  EXPECT_EQ(result.moves, 0);
}

TEST(Planner, NestsRerunsAboutAsWellAsBinomialCheckpointing) {
  constexpr int kLayers = 30;
  for (const int slots : {2, 3, 5}) {
    // Beside the slots, a backward op holds two gradients.
    const PlanResult result = plan(training_chain(kLayers), {100 * (slots + 2), Order::fixed, 0.5});
    ASSERT_TRUE(result.fits) << slots;
    EXPECT_LE(result.seconds, 1.05 * (binomial_runs(kLayers - 1, slots) + 1 + 2 * (kLayers - 1))) << slots;
  }
}

TEST(Planner, ReordersOnlyWhenAllowed) {
  Graph graph;
  const ValueId a = add_op(graph, 1, {}, 100);
  const ValueId b = add_op(graph, 1, {}, 100);
  graph.results = {add_op(graph, 1, {a}, 1), add_op(graph, 1, {b}, 1)};
  EXPECT_EQ(plan(graph, {110, Order::free}).seconds, 4);
  EXPECT_EQ(plan(graph, {110, Order::fixed}).seconds, 6);
}

TEST(Planner, ExplainsARefusal) {
  Graph graph = training_chain(6);
  graph.ops[8].workspace_bytes = 1000;
  const PlanResult result = plan(graph, {1200, Order::fixed});
  EXPECT_FALSE(result.fits);
  EXPECT_EQ(result.ending, Ending::below_floor);
  EXPECT_EQ(result.floor_bytes, 1300);
  EXPECT_EQ(result.peak_bytes, 1300);
  EXPECT_EQ(result.peak_op, 8);
  EXPECT_THAT(result.alive_at_peak, testing::UnorderedElementsAre(2, 7, 8));
}

TEST(Planner, HidesCopiesBehindCompute) {
  Graph graph = training_chain(20);
  graph.tiers.push_back({"disk", 10'000, 200, 200, 0.01, 0.01});
  const PlanResult result = plan(graph, {600, Order::fixed, 0.2});
  ASSERT_TRUE(result.fits);
  EXPECT_EQ(result.seconds, result.plain_seconds);
  graph.tiers[0].write_bytes_per_second = graph.tiers[0].read_bytes_per_second = 165;
  EXPECT_EQ(simulate(graph, result.plan).stall_seconds, 0);
}

TEST(Planner, MixesCopiesAndRerunsOnASlowLink) {
  Graph graph = training_chain(24);
  const double reruns_only = plan(graph, {700, Order::fixed, 0.2}).seconds;
  graph.tiers.push_back({"disk", 10'000, 50, 50});
  const PlanResult mixed = plan(graph, {700, Order::fixed, 0.2});
  for (Op& op : graph.ops) op.once = true;
  const PlanResult copies_only = plan(graph, {700, Order::fixed, 0.2});
  ASSERT_TRUE(mixed.fits && copies_only.fits);
  EXPECT_LT(mixed.seconds, reruns_only);
  EXPECT_LT(mixed.seconds, copies_only.seconds);
  EXPECT_GT(copies_only.lower_bound_seconds, copies_only.plain_seconds);
}

TEST(Planner, RerunsWhereCopiesTakeTooMuchCompute) {
  Graph graph = training_chain(24);
  const double reruns_only = plan(graph, {1200, Order::fixed, 0.2}).seconds;
  graph.tiers.push_back({"disk", 10'000, 1e6, 1e6});
  EXPECT_LT(plan(graph, {1200, Order::fixed, 0.2}).seconds, reruns_only);
  graph.tiers[0].compute_seconds_per_byte = 1;
  EXPECT_DOUBLE_EQ(plan(graph, {1200, Order::fixed, 0.2}).seconds, reruns_only);
}

TEST(Planner, ATierDoesNotKeepALongGraphFromFitting) {
  Graph graph = training_chain(3000);
  const PlanOptions options{simulate_plain(graph).peak_bytes / 2, Order::fixed, 0.1};
  ASSERT_TRUE(plan(graph, options).fits);
  graph.tiers.push_back({"disk", 1'000'000, 50, 50});
  EXPECT_TRUE(plan(graph, options).fits);
}

TEST(Planner, FollowsPlacements) {
  Graph graph = training_chain(8);
  graph.backward.reset();
  graph.tiers.push_back({"host", 100, 1000, 1000});
  graph.values[1].placement = graph.values[2].placement = graph.values[4].placement = Placement::remat;
  graph.values[3].placement = Placement::offload;
  graph.values[5].placement = Placement::remat;
  graph.ops[5].once = true;
  const PlanResult result = plan(graph, {10'000});
  for (const OpId op : {1, 2, 4}) EXPECT_EQ(count_steps(result.plan, Kind::run, op), 2) << op;
  EXPECT_EQ(count_steps(result.plan, Kind::prefetch, 3), 1);
  EXPECT_EQ(result.seconds, result.plain_seconds + 3);
  EXPECT_THAT(result.unmet, ElementsAre(5));
}

TEST(Planner, NeverRemakesAValueFixedOnTheDevice) {
  Graph graph = training_chain(10);
  graph.ops[2].seconds = 0.01;
  ASSERT_GT(count_steps(plan(graph, {700, Order::fixed}).plan, Kind::run, 2), 1);
  graph.values[2].placement = Placement::device;
  const PlanResult result = plan(graph, {700, Order::fixed});
  EXPECT_TRUE(result.fits);
  EXPECT_EQ(count_steps(result.plan, Kind::run, 2), 1);
}

TEST(Planner, RemakesViewsWithTheirStorage) {
  Graph graph;
  const ValueId base = add_op(graph, 1, {}, 100);
  const ValueId view = add_op(graph, 0, {base}, 0);
  graph.values[view].view_of = base;
  const ValueId large = add_op(graph, 1, {add_op(graph, 1, {view}, 1)}, 100);
  add_op(graph, 1, {view, add_op(graph, 1, {large}, 1)}, 1);
  const PlanResult result = plan(graph, {110});
  EXPECT_TRUE(result.fits);
  EXPECT_EQ(count_steps(result.plan, Kind::run, 1), 2);
}

TEST(Planner, StopsWhenAsked) {
  const std::atomic<bool> stop = true;
  const PlanResult result = plan(training_chain(100), {2000, Order::fixed, 1, &stop});
  EXPECT_EQ(result.ending, Ending::stopped);
  EXPECT_EQ(result.moves, 0);
}

TEST(Planner, TakesAnEmptyGraphAndRefusesBadOptions) {
  EXPECT_TRUE(plan(Graph{}, {0}).fits);
  EXPECT_THROW(static_cast<void>(plan(Graph{}, {-1})), std::invalid_argument);
  EXPECT_THROW(static_cast<void>(plan(Graph{}, {1, Order::free, 0})), std::invalid_argument);
}

// plan() passes every plan through the simulator, which throws at one that is not valid.
TEST(Planner, HoldsItsPromisesOnGraphsWithEveryFeature) {
  int fitted = 0;
  for (unsigned seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Graph graph = rich_graph(dice, 4 + dice.below(24), seed % 3 == 0);
    const PlanOptions options{simulate_plain(graph).peak_bytes * (60 + dice.below(45)) / 100,
                              dice.one_in(2) ? Order::fixed : Order::free, 0.02};
    const PlanResult result = plan(graph, options);
    ASSERT_LE(result.floor_bytes, result.peak_bytes);
    ASSERT_TRUE(options.order == Order::free || keeps_order(result.plan));
    if (result.fits) {
      ++fitted;
      ASSERT_LE(result.lower_bound_seconds, result.seconds);
      ASSERT_EQ(plan(graph, options).plan.steps, result.plan.steps);
    } else {
      ASSERT_TRUE(plan(graph, {result.peak_bytes, options.order, options.effort}).fits);
    }
  }
  EXPECT_GT(fitted, 200);
}

TEST(Frontier, IsMonotone) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    Dice dice(seed);
    const std::vector<FrontierPoint> points = frontier(rich_graph(dice, 30, false), {.effort = 0.002}, 6);
    EXPECT_EQ(points.front().result.seconds, points.front().result.plain_seconds);
    for (std::size_t at = 1; at < points.size(); ++at) {
      EXPECT_LE(points[at].result.peak_bytes, std::min(points[at].budget_bytes, points[at - 1].result.peak_bytes));
      EXPECT_GE(points[at].result.seconds, points[at - 1].result.seconds);
    }
  }
}

}  // namespace
}  // namespace lowtide
