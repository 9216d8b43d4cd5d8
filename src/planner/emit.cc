#include "planner/emit.h"

#include <algorithm>
#include <map>

namespace lowtide::planner {
namespace {

class Emitter {
 public:
  explicit Emitter(const Problem& problem)
      : problem_(problem), graph_(problem.graph), made_at_(problem.values.size(), kNone), ran_(problem.ops.size()) {
    Rows::Entries views;
    for (ValueId value = 0; value < std::ssize(graph_.values); ++value) {
      if (problem.storage[value] == value) continue;
      for (const Hold& hold : graph_.values[value].holds) views.emplace_back(hold.first, value);
    }
    held_views_ = Rows(problem.ops.size(), std::move(views));
  }

  Plan run(const Sequence& sequence) {
    const std::map<std::pair<std::size_t, ValueId>, std::uint8_t> writes = find_writes(sequence);
    auto write = writes.begin();
    std::map<ValueId, std::size_t> offload_steps;
    for (std::size_t at = 0; at < sequence.size(); ++at) {
      const Task& task = sequence[at];
      if (task.kind == Task::Kind::store) {
        plan_.steps[offload_steps[task.id]].until = last_step();
      } else if (task.kind == Task::Kind::load) {
        plan_.steps.push_back({PlanStep::Kind::prefetch, task.id, task.tier});
        made_at_[task.id] = last_step();
      } else if (task.id != problem_.turn) {
        for (const ValueId value : graph_.ops[task.id].inputs) renew(value);
        for (const ValueId value : graph_.ops[task.id].outputs) renew_base(value, task.id);
        if (!ran_[task.id]) {
          for (const ValueId value : held_views_[task.id]) {
            if (problem_.values[value].producer != task.id) renew(value);
          }
        }
        run_op(task.id);
      }
      for (; write != writes.end() && write->first.first == at; ++write) {
        offload_steps[write->first.second] = plan_.steps.size();
        plan_.steps.push_back({PlanStep::Kind::offload, write->first.second, write->second});
      }
    }
    for (const ValueId value : graph_.results) renew(value);
    return std::move(plan_);
  }

 private:
  std::int32_t last_step() const { return static_cast<std::int32_t>(plan_.steps.size()) - 1; }

  // Each store, under the position of the run that made its copy.
  std::map<std::pair<std::size_t, ValueId>, std::uint8_t> find_writes(const Sequence& sequence) const {
    std::map<std::pair<std::size_t, ValueId>, std::uint8_t> writes;
    std::vector<std::size_t> latest_run(problem_.ops.size());
    for (std::size_t at = 0; at < sequence.size(); ++at) {
      const Task& task = sequence[at];
      if (task.kind == Task::Kind::run) latest_run[task.id] = at;
      if (task.kind == Task::Kind::store) writes[{latest_run[problem_.values[task.id].producer], task.id}] = task.tier;
    }
    return writes;
  }

  void run_op(OpId op) {
    plan_.steps.push_back({PlanStep::Kind::run, op});
    ran_[op] = true;
    for (const ValueId value : graph_.ops[op].outputs) made_at_[value] = last_step();
  }

  bool is_stale(ValueId value) const {
    const ValueId base = problem_.storage[value];
    return problem_.values[base].bytes > 0 && made_at_[value] < made_at_[base];
  }

  void renew_base(ValueId value, OpId op) {
    const std::optional<ValueId> base = graph_.values[value].view_of;
    if (base && problem_.values[*base].producer != op) renew(*base);
  }

  // Reruns the view ops that lead from the latest copy of a storage to `value`.
  void renew(ValueId value) {
    if (!is_stale(value)) return;
    std::vector<ValueId> pending = {value};
    while (!pending.empty()) {
      const ValueId view = pending.back();
      const OpId op = problem_.values[view].producer;
      const std::size_t waiting = pending.size();
      if (is_stale(view)) {
        for (const ValueId input : graph_.ops[op].inputs) {
          if (is_stale(input)) pending.push_back(input);
        }
        for (const ValueId output : graph_.ops[op].outputs) {
          const ValueId base = graph_.values[output].view_of.value_or(output);
          if (problem_.values[base].producer != op && is_stale(base)) pending.push_back(base);
        }
        if (pending.size() == waiting) run_op(op);
      }
      if (pending.size() == waiting) pending.pop_back();
    }
  }

  const Problem& problem_;
  const Graph& graph_;
  std::vector<std::int32_t> made_at_;
  std::vector<bool> ran_;
  Rows held_views_;
  Plan plan_;
};

}  // namespace

Plan emit(const Problem& problem, const Sequence& sequence) { return Emitter(problem).run(sequence); }

}  // namespace lowtide::planner
