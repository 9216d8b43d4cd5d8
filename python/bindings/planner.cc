#include "lowtide/planner.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "lowtide/loop.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace lowtide::python {
namespace {

PlanOptions make_options(std::int64_t budget_bytes, const std::string& order, double effort) {
  if (order != "fixed" && order != "free")
    throw std::invalid_argument("order is 'fixed' or 'free', not '" + order + "'");
  return {budget_bytes, order == "fixed" ? Order::fixed : Order::free, effort};
}

void bind_loops(nb::module_& module) {
  nb::class_<TripOption>(module, "TripOption")
      .def(nb::init<std::int64_t, std::int64_t, double>(), "saved_bytes"_a, "working_bytes"_a, "backward_seconds"_a)
      .def_ro("saved_bytes", &TripOption::saved_bytes)
      .def_ro("working_bytes", &TripOption::working_bytes)
      .def_ro("backward_seconds", &TripOption::backward_seconds);
  nb::class_<LoopLevels>(module, "LoopLevels")
      .def_ro("segments", &LoopLevels::segments)
      .def_ro("option", &LoopLevels::option)
      .def_ro("fits", &LoopLevels::fits)
      .def_ro("held_bytes", &LoopLevels::held_bytes)
      .def_ro("peak_bytes", &LoopLevels::peak_bytes)
      .def_ro("seconds", &LoopLevels::seconds);
  module.def(
      "plan_levels",
      [](std::int64_t trips, std::int64_t carry_bytes, double forward_seconds, std::vector<TripOption> options,
         std::int64_t budget_bytes) {
        return plan_levels({trips, carry_bytes, forward_seconds, std::move(options)}, budget_bytes);
      },
      "trips"_a, "carry_bytes"_a, "forward_seconds"_a, "options"_a, "budget_bytes"_a);
  nb::class_<LoopResult>(module, "LoopResult")
      .def_ro("levels", &LoopResult::levels)
      .def_ro("body", &LoopResult::body)
      .def_ro("kept", &LoopResult::kept);
  module.def(
      "plan_loop",
      [](const Loop& loop, std::int64_t budget_bytes, const std::string& order, double effort) {
        return plan_loop(loop, make_options(budget_bytes, order, effort));
      },
      "loop"_a, "budget_bytes"_a, nb::kw_only(), "order"_a = "free", "effort"_a = 1.0,
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace

void bind_planner(nb::module_& module) {
  nb::class_<PlanResult>(module, "PlanResult")
      .def_ro("plan", &PlanResult::plan)
      .def_ro("fits", &PlanResult::fits)
      .def_ro("peak_bytes", &PlanResult::peak_bytes)
      .def_ro("seconds", &PlanResult::seconds)
      .def_ro("plain_seconds", &PlanResult::plain_seconds)
      .def_ro("lower_bound_seconds", &PlanResult::lower_bound_seconds)
      .def_ro("floor_bytes", &PlanResult::floor_bytes)
      .def_prop_ro("ending", [](const PlanResult& result) { return to_string(result.ending); })
      .def_ro("moves", &PlanResult::moves)
      .def_ro("peak_op", &PlanResult::peak_op)
      .def_ro("alive_at_peak", &PlanResult::alive_at_peak)
      .def_ro("unmet", &PlanResult::unmet);
  module.def(
      "plan",
      [](const Graph& graph, std::int64_t budget_bytes, const std::string& order, double effort) {
        return plan(graph, make_options(budget_bytes, order, effort));
      },
      "graph"_a, "budget_bytes"_a, nb::kw_only(), "order"_a = "free", "effort"_a = 1.0,
      nb::call_guard<nb::gil_scoped_release>());
  bind_loops(module);
}

}  // namespace lowtide::python
