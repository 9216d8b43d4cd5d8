#include "planner/bound.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "planner/flow.h"

namespace lowtide::planner {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kRounding = 1e-12;  // Relative. Taken off each flow, so that rounding cannot overstate a bound.

// By the rules of the simulator, which allow more than the search tries.
bool could_remake(const Problem& problem, ValueId value) {
  const OpId op = problem.values[value].producer;
  const bool fixed = problem.graph.values[value].placement == Placement::device && problem.writes[op].size() == 1;
  return !problem.graph.ops[op].once && !fixed;
}

double tier_capacity(const Problem& problem) {
  double bytes = 0;
  for (const Tier& tier : problem.graph.tiers) bytes += static_cast<double>(tier.capacity_bytes);
  return bytes;
}

std::int64_t own_bytes(const Problem& problem, OpId op) {
  std::int64_t bytes = problem.pinned_bytes + problem.ops[op].output_bytes + problem.ops[op].workspace_bytes;
  for (const ValueId value : problem.reads[op]) bytes += problem.values[value].bytes;
  return bytes;
}

// The ops with the most memory in the listed order, at most one from each stretch, when only `counted` values wait.
template <typename Counted>
std::vector<OpId> busiest_ops(const Problem& problem, std::size_t count, Counted counted) {
  const std::vector<OpId> listed = problem.listed_order();
  const auto size = static_cast<std::int32_t>(listed.size());
  std::vector<std::int32_t> place(size);
  for (std::int32_t at = 0; at < size; ++at) place[listed[at]] = at;
  std::vector<std::int32_t> last(problem.values.size(), kNone);
  for (std::int32_t at = 0; at < size; ++at) {
    for (const ValueId value : problem.reads[listed[at]]) last[value] = counted(value) ? at : kNone;
  }
  for (const ValueId value : problem.results) last[value] = counted(value) ? size : kNone;
  for (const auto& [value, hold] : problem.holds) {
    if (counted(value) || hold.first == problem.values[value].producer)
      last[value] = std::max(last[value], place[hold.last] + 1);
  }
  std::vector<std::int64_t> live(size + 1);
  for (ValueId value = 0; value < std::ssize(last); ++value) {
    if (last[value] == kNone) continue;
    live[place[problem.values[value].producer] + 1] += problem.values[value].bytes;
    live[last[value]] -= problem.values[value].bytes;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  live.pop_back();
  for (std::int32_t at = 0; at < size; ++at) live[at] += own_bytes(problem, listed[at]);
  std::vector<OpId> busiest;
  for (auto top = std::ranges::max_element(live); *top >= 0 && busiest.size() < count;
       top = std::ranges::max_element(live)) {
    const auto at = static_cast<std::int32_t>(top - live.begin());
    busiest.push_back(listed[at]);
    std::fill(live.begin() + std::max(0, at - size / 32), live.begin() + std::min(size, at + size / 32 + 1), -1);
  }
  return busiest;
}

// The choice between keeping and remaking across one op's first run, as a flow network.
class Cut {
 public:
  // A choice, and a flow that proves that none has a lower seconds + price * bytes.
  struct Choice {
    double seconds = 0;
    double bytes = 0;
    double flow = 0;
  };

  Cut(const Problem& problem, OpId at)
      : problem_(problem), side_(problem.ops.size()), flow_(2 + problem.ops.size() + problem.values.size()) {
    find_sides(at);
    std::vector<bool> present(problem.values.size());
    fixed_bytes_ = own_bytes(problem, at);
    for (const ValueId value : problem.reads[at]) present[value] = true;
    for (const ValueId value : problem.writes[at]) present[value] = true;
    for (const auto& [value, hold] : std::span(problem.holds).first(problem.given_holds)) {
      const bool covers = (hold.first == at || side_[hold.first] < 0) && (hold.last == at || side_[hold.last] > 0);
      if (covers && !present[value]) fixed_bytes_ += problem.values[value].bytes;
      if (covers) present[value] = true;
    }
    build(present);
  }

  std::int64_t fixed_bytes() const { return fixed_bytes_; }
  double needed_bytes() const { return needed_bytes_; }

  Choice choose(double price, const std::vector<double>& op_seconds) {
    for (const int edge : rigid_) flow_.set_capacity(edge, kInfinity);
    for (const auto& [value, edge] : keeps_)
      flow_.set_capacity(edge, price * static_cast<double>(problem_.values[value].bytes));
    for (const auto& [op, edge] : reruns_) flow_.set_capacity(edge, op_seconds[op]);
    Choice choice{.flow = flow_.maximize(200'000 + 60 * std::ssize(rigid_)) * (1 - kRounding)};
    for (const auto& [value, edge] : keeps_) {
      const bool kept = flow_.reached(value_node(value)) &&
                        !(could_remake(problem_, value) && flow_.reached(op_node(problem_.values[value].producer)));
      choice.bytes += kept ? static_cast<double>(problem_.values[value].bytes) : 0;
    }
    for (const auto& [op, edge] : reruns_) choice.seconds += flow_.reached(op_node(op)) ? op_seconds[op] : 0;
    return choice;
  }

  // Takes the seconds that the last flow relied on, so that another cut's bound can be added to this one's.
  void use_up(std::vector<double>& op_seconds) const {
    for (const auto& [op, edge] : reruns_) op_seconds[op] = std::max(0.0, op_seconds[op] - flow_.flow_on(edge));
  }

  // The most that can be in the tiers at this op, in a plan that adds `extra_seconds`.
  double offloaded_bytes(double extra_seconds) const {
    double bytes = 0;
    for (const Tier& tier : problem_.graph.tiers) {
      bytes += std::min({static_cast<double>(tier.capacity_bytes),
                         tier.write_bytes_per_second * (most_before_ + extra_seconds),
                         tier.read_bytes_per_second * (most_after_ + extra_seconds)});
    }
    return bytes;
  }

 private:
  static int op_node(OpId op) { return 2 + op; }
  int value_node(ValueId value) const { return 2 + problem_.op_count() + value; }

  // Marks the ops that must first run before `at` with -1, and those that must run after it with 1.
  void find_sides(OpId at) {
    const std::vector<OpId> listed = problem_.listed_order();
    const auto place = std::ranges::find(listed, at);
    const auto each_earlier = [&](OpId op, auto visit) {
      for (const ValueId value : problem_.reads[op]) visit(problem_.values[value].producer);
      for (const OpId other : problem_.before[op]) visit(other);
    };
    if (problem_.order == Order::fixed) {
      for (auto op = listed.begin(); op != listed.end(); ++op) side_[*op] = op < place ? -1 : op > place ? 1 : 0;
    } else {
      for (auto op = std::make_reverse_iterator(place + 1); op != listed.rend(); ++op) {
        if (*op == at || side_[*op] < 0) each_earlier(*op, [&](OpId other) { side_[other] = -1; });
      }
      for (auto op = place + 1; op != listed.end(); ++op) {
        each_earlier(*op, [&](OpId other) { side_[*op] |= static_cast<int>(other == at || side_[other] > 0); });
      }
    }
    for (const OpId op : listed) {
      if (op != at && side_[op] <= 0) most_before_ += problem_.ops[op].seconds;
      if (op != at && side_[op] >= 0) most_after_ += problem_.ops[op].seconds;
    }
  }

  void build(const std::vector<bool>& present) {
    std::vector<bool> needed(problem_.values.size());
    for (const ValueId value : problem_.results) needed[value] = true;
    for (OpId op = 0; op < problem_.op_count(); ++op) {
      if (side_[op] <= 0) continue;
      for (const ValueId value : problem_.reads[op]) needed[value] = true;
    }
    for (OpId op = 0; op < problem_.op_count(); ++op) {
      if (side_[op] >= 0) continue;
      for (const ValueId value : problem_.writes[op]) {
        if (present[value]) continue;
        keeps_.emplace_back(
            value, flow_.add_edge(value_node(value), could_remake(problem_, value) ? op_node(op) : Flow::kSink));
        if (!needed[value]) continue;
        rigid_.push_back(flow_.add_edge(Flow::kSource, value_node(value)));
        needed_bytes_ += static_cast<double>(problem_.values[value].bytes);
      }
      if (problem_.writes[op].empty() || problem_.graph.ops[op].once) continue;
      for (const ValueId value : problem_.reads[op]) {
        if (!present[value]) rigid_.push_back(flow_.add_edge(op_node(op), value_node(value)));
      }
      reruns_.emplace_back(op, flow_.add_edge(op_node(op), Flow::kSink));
    }
  }

  const Problem& problem_;
  std::vector<int> side_;
  Flow flow_;
  std::vector<int> rigid_;
  std::vector<std::pair<ValueId, int>> keeps_;
  std::vector<std::pair<OpId, int>> reruns_;
  std::int64_t fixed_bytes_ = 0;
  double needed_bytes_ = 0;
  double most_before_ = 0;
  double most_after_ = 0;
};

// The least `extra` with extra >= flow - price * (room + what the tiers can take in that time).
double implied_seconds(const Cut& cut, double flow, double price, double room) {
  const auto wanted = [&](double extra) { return flow - price * (room + cut.offloaded_bytes(extra)); };
  double high = std::max(0.0, wanted(0));
  double low = std::max(0.0, wanted(high));
  for (int step = 0; step < 40 && low < high; ++step) {
    const double middle = (low + high) / 2;
    (middle < wanted(middle) ? low : high) = middle;
  }
  return low;
}

// The bound is concave in the price, and each choice is a tangent to it: try where the nearest two tangents meet.
double bound_at(Cut& cut, std::int64_t budget_bytes, std::vector<double>& op_seconds) {
  const auto room = static_cast<double>(budget_bytes - cut.fixed_bytes());
  const double target = room + cut.offloaded_bytes(0);
  if (cut.needed_bytes() <= target) return 0;
  Cut::Choice large{0, cut.needed_bytes()};
  Cut::Choice small{std::accumulate(op_seconds.begin(), op_seconds.end(), 0.0), 0};
  double best = 0;
  double best_price = 0;
  double price = 0;
  for (int step = 0; step < 10; ++step) {
    const double next = (small.seconds - large.seconds) / (large.bytes - small.bytes);
    if (!(next > 0) || !std::isfinite(next) || next == price) break;
    const Cut::Choice choice = cut.choose(price = next, op_seconds);
    if (const double seconds = implied_seconds(cut, choice.flow, price, room); seconds > best) {
      best = seconds;
      best_price = price;
    }
    (choice.bytes > target ? large : small) = choice;
  }
  if (best == 0) return 0;
  if (best_price != price) cut.choose(best_price, op_seconds);
  cut.use_up(op_seconds);
  return best;
}

std::size_t cuts_to_try(const Problem& problem) { return std::clamp<std::size_t>(8000 / problem.ops.size(), 1, 8); }

}  // namespace

std::int64_t floor_bytes(const Problem& problem) {
  std::int64_t floor = problem.pinned_bytes;
  if (problem.ops.empty()) return floor;
  for (OpId op = 0; op < problem.op_count(); ++op) floor = std::max(floor, own_bytes(problem, op));
  const std::vector<double> free_reruns(problem.ops.size());
  const bool tiers = !problem.graph.tiers.empty();
  const auto stays = [&](ValueId value) { return !tiers && !could_remake(problem, value); };
  for (const OpId op : busiest_ops(problem, cuts_to_try(problem), stays)) {
    Cut cut(problem, op);
    const double kept = std::max(0.0, cut.choose(1, free_reruns).flow - tier_capacity(problem));
    floor = std::max(floor, cut.fixed_bytes() + static_cast<std::int64_t>(std::ceil(kept)));
  }
  return floor;
}

double least_extra_seconds(const Problem& problem, std::int64_t budget_bytes) {
  if (problem.ops.empty()) return 0;
  std::vector<double> op_seconds;
  op_seconds.reserve(problem.ops.size());
  for (const OpFacts& op : problem.ops) op_seconds.push_back(op.seconds);
  // Two cuts may share one stall, so with tiers their bounds cannot be added.
  const std::size_t cuts = problem.graph.tiers.empty() ? cuts_to_try(problem) : 1;
  double total = 0;
  for (const OpId op : busiest_ops(problem, cuts, [](ValueId) { return true; })) {
    Cut cut(problem, op);
    total += bound_at(cut, budget_bytes, op_seconds);
  }
  return total;
}

}  // namespace lowtide::planner
