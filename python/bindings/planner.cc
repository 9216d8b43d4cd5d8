#include "lowtide/planner.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace nb = nanobind;
using namespace nb::literals;

namespace lowtide::python {

void bind_planner(nb::module_& module) {
  nb::class_<PlanResult>(module, "PlanResult")
      .def_ro("plan", &PlanResult::plan)
      .def_ro("fits", &PlanResult::fits)
      .def_ro("peak_bytes", &PlanResult::peak_bytes)
      .def_ro("seconds", &PlanResult::seconds)
      .def_ro("plain_seconds", &PlanResult::plain_seconds)
      .def_ro("peak_op", &PlanResult::peak_op)
      .def_ro("alive_at_peak", &PlanResult::alive_at_peak);
  module.def(
      "plan",
      [](const Graph& graph, std::int64_t budget_bytes, const std::string& order, double effort) {
        if (order != "fixed" && order != "free")
          throw std::invalid_argument("order is 'fixed' or 'free', not '" + order + "'");
        return plan(graph, {budget_bytes, order == "fixed" ? Order::fixed : Order::free, effort});
      },
      "graph"_a, "budget_bytes"_a, nb::kw_only(), "order"_a = "free", "effort"_a = 1.0,
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace lowtide::python
