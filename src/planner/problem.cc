#include "planner/problem.h"

#include <algorithm>
#include <numeric>

#include "graph/order.h"

namespace lowtide::planner {

Rows::Rows(std::size_t rows, Entries entries) : starts_(rows + 1) {
  std::ranges::sort(entries);
  entries.erase(std::unique(entries.begin(), entries.end()), entries.end());
  ids_.reserve(entries.size());
  for (const auto& [row, id] : entries) {
    ++starts_[row + 1];
    ids_.push_back(id);
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
}

Problem::Problem(const Graph& graph, Order order, bool split)
    : graph(graph), order(order), ops(graph.ops.size()), values(graph.values.size()) {
  const auto leaves = [](const Value& value) {
    return value.placement.value_or(Placement::device) != Placement::device;
  };
  if (split || (!ops.empty() && std::ranges::any_of(graph.values, leaves))) {
    turn = op_count();
    ops.emplace_back();
  }
  find_storage();
  link();
  given_holds = holds.size();
  find_freedom();
  if (turn != kNone) {
    const std::optional<OpId> marked = find_backward(graph);
    backward = marked ? *marked : infer_backward();
  }
  apply_placements();
  Rows::Entries ends;
  for (const auto& [value, hold] : holds) {
    ends.emplace_back(hold.first, value);
    ends.emplace_back(hold.last, value);
  }
  held = Rows(ops.size(), std::move(ends));
  if (order == Order::free) order_first_runs();
}

std::vector<OpId> Problem::listed_order() const {
  std::vector<OpId> listed(graph.ops.size());
  std::iota(listed.begin(), listed.end(), 0);
  if (turn != kNone) listed.insert(listed.begin() + backward, turn);
  return listed;
}

void Problem::find_storage() {
  storage.assign(values.size(), kNone);
  for (ValueId id = 0; id < std::ssize(values); ++id) {
    ValueId base = id;
    while (storage[base] == kNone && graph.values[base].view_of) base = *graph.values[base].view_of;
    const ValueId root = storage[base] == kNone ? base : storage[base];
    for (ValueId link = id; link != base; link = *graph.values[link].view_of) storage[link] = root;
    storage[base] = root;
    if (root == id && graph.values[id].pinned) pinned_bytes += graph.values[id].bytes;
  }
}

void Problem::link() {
  Rows::Entries written;
  Rows::Entries read;
  for (OpId id = 0; id < std::ssize(graph.ops); ++id) {
    const Op& op = graph.ops[id];
    ops[id] = {op.seconds, 0, op.workspace_bytes, !op.once};
    plain_seconds += op.seconds;
    for (const ValueId value : op.outputs) {
      values[value].producer = id;
      if (storage[value] != value || graph.values[value].pinned || graph.values[value].bytes == 0) continue;
      values[value].bytes = graph.values[value].bytes;
      ops[id].output_bytes += values[value].bytes;
      mean_bytes += static_cast<double>(values[value].bytes) / op_count();
      written.emplace_back(id, value);
    }
    for (const auto* list : {&op.inputs, &op.outputs}) {
      for (const ValueId value : *list) {
        const ValueFacts& base = values[storage[value]];
        if (base.bytes > 0 && base.producer != id) read.emplace_back(id, storage[value]);
      }
    }
  }
  writes = Rows(ops.size(), std::move(written));
  reads = Rows(ops.size(), std::move(read));
  for (const ValueId value : graph.results) {
    if (values[storage[value]].bytes > 0) results.push_back(storage[value]);
  }
  for (ValueId value = 0; value < std::ssize(values); ++value) {
    if (values[storage[value]].bytes == 0) continue;
    for (const Hold& hold : graph.values[value].holds) holds.emplace_back(storage[value], hold);
  }
}

void Problem::find_freedom() {
  // A new copy of a storage needs its views made again. The search takes that as free, so it must be harmless.
  std::vector<bool> anchored(values.size());
  for (OpId id = 0; id < std::ssize(graph.ops); ++id) {
    const Op& op = graph.ops[id];
    const auto shares = [&](ValueId value) { return storage[value] == storage[op.outputs[0]]; };
    const bool pure = !op.once && op.workspace_bytes == 0 && writes[id].empty() && reads[id].size() == 1 &&
                      std::ranges::all_of(op.outputs, shares);
    for (const ValueId value : op.outputs) {
      const ValueId base = storage[value];
      if (base == value || pure || values[base].bytes == 0) continue;
      anchored[base] = true;
      ops[values[base].producer].can_rerun = false;
    }
  }
  for (ValueId id = 0; id < std::ssize(values); ++id) {
    ValueFacts& value = values[id];
    if (value.bytes == 0 || anchored[id]) continue;
    value.can_remake = ops[value.producer].can_rerun;
    value.can_offload =
        std::ranges::any_of(graph.tiers, [&](const Tier& tier) { return tier.capacity_bytes >= value.bytes; });
  }
}

void Problem::order_first_runs() {
  Rows::Entries edges;
  const auto require = [&](OpId earlier, OpId later) {
    if (earlier != kNone && earlier != later) edges.emplace_back(later, earlier);
  };
  OpId last_once = kNone;
  for (OpId id = 0; id < std::ssize(graph.ops); ++id) {
    const Op& op = graph.ops[id];
    if (op.once) require(std::exchange(last_once, id), id);
    for (const ValueId value : op.inputs) {
      if (values[value].bytes == 0) require(values[value].producer, id);
    }
    for (const ValueId value : op.outputs) {
      if (graph.values[value].view_of) require(values[*graph.values[value].view_of].producer, id);
    }
  }
  for (ValueId value = 0; value < std::ssize(values); ++value) {
    for (const Hold& hold : graph.values[value].holds) require(values[value].producer, hold.first);
  }
  for (const auto& [value, hold] : holds) {
    require(values[value].producer, hold.first);
    require(hold.first, hold.last);
  }
  before = Rows(ops.size(), edges);
  for (auto& edge : edges) std::swap(edge.first, edge.second);
  after = Rows(ops.size(), std::move(edges));
}

// Saved values all wait across the start of the backward pass, and for longer than anything else does.
OpId Problem::infer_backward() const {
  struct Wait {
    OpId from = 0;
    OpId to = 0;
    OpId latest = kNone;
  };
  std::vector<Wait> longest(values.size());
  for (OpId op = 0; op < op_count(); ++op) {
    for (const ValueId value : reads[op]) {
      Wait& wait = longest[value];
      const OpId from = std::max(wait.latest, values[value].producer);
      if (op - from > wait.to - wait.from) wait = {from, op};
      wait.latest = op;
    }
  }
  std::vector<std::int64_t> weight(ops.size());
  for (const Wait& wait : longest) {
    weight[wait.from] += wait.to - wait.from;
    weight[wait.to] -= wait.to - wait.from;
  }
  std::partial_sum(weight.begin(), weight.end(), weight.begin());
  return static_cast<OpId>(std::ranges::max_element(weight) - weight.begin()) + 1;
}

void Problem::apply_placements() {
  std::vector<OpId> last_read(values.size(), kNone);
  for (OpId op = 0; op < op_count(); ++op) {
    for (const ValueId value : reads[op]) last_read[value] = op;
  }
  std::vector<bool> stays(values.size());
  for (const ValueId value : results) stays[value] = true;
  for (const auto& [value, hold] : holds)
    stays[value] = stays[value] || (hold.first < backward && backward <= hold.last);
  for (ValueId id = 0; id < std::ssize(values); ++id) {
    const std::optional<Placement> placement = graph.values[id].placement;
    const ValueId base = storage[id];
    ValueFacts& value = values[base];
    if (!placement || value.bytes == 0) continue;
    if (*placement == Placement::device) {
      value.can_remake = value.can_offload = value.must_leave = false;
      // A rerun for another output must not take the first copy's place.
      if (writes[value.producer].size() > 1 && last_read[base] != kNone) {
        holds.emplace_back(base, Hold{value.producer, last_read[base]});
      }
    } else if (value.producer < backward) {
      const bool remat = *placement == Placement::remat;
      value.must_leave = !stays[base] && (remat ? value.can_remake : value.can_offload);
      if (value.must_leave) (remat ? value.can_offload : value.can_remake) = false;
      if (!value.must_leave && last_read[base] >= backward) unmet.push_back(id);
    }
  }
}

}  // namespace lowtide::planner
