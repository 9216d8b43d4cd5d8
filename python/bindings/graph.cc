#include "lowtide/graph.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "graph/serialize.h"
#include "lowtide/plan.h"
#include "lowtide/simulator.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace lowtide::python {
namespace {

using Ids = std::vector<std::int32_t>;

void bind_values(nb::module_& module) {
  nb::enum_<Placement>(module, "Placement")
      .value("device", Placement::device)
      .value("offload", Placement::offload)
      .value("remat", Placement::remat);
  nb::class_<Value>(module, "Value")
      .def(
          "__init__",
          [](Value* self, std::int64_t bytes, const std::string& name, bool pinned, std::optional<ValueId> view_of,
             const std::string& path, const std::string& kind) {
            new (self)
                Value{.bytes = bytes, .name = name, .pinned = pinned, .view_of = view_of, .module = path, .kind = kind};
          },
          "bytes"_a = 0, nb::kw_only(), "name"_a = "", "pinned"_a = false, "view_of"_a = nb::none(), "module"_a = "",
          "kind"_a = "")
      .def_rw("bytes", &Value::bytes)
      .def_rw("name", &Value::name)
      .def_rw("pinned", &Value::pinned)
      .def_rw("view_of", &Value::view_of, nb::for_setter(nb::arg().none()))
      .def_rw("placement", &Value::placement, nb::for_setter(nb::arg().none()))
      .def_rw("module", &Value::module)
      .def_rw("kind", &Value::kind);
}

void bind_ops(nb::module_& module) {
  nb::class_<Loop>(module, "Loop")
      .def(
          "__init__",
          [](Loop* self, Graph body, std::int64_t trips, Ids carry, std::optional<OpId> reverse) {
            new (self) Loop{std::make_shared<Graph>(std::move(body)), trips, std::move(carry), reverse};
          },
          "body"_a, "trips"_a, "carry"_a, nb::kw_only(), "reverse"_a = nb::none())
      .def_prop_ro("body", [](const Loop& loop) { return *loop.body; })
      .def_ro("trips", &Loop::trips)
      .def_ro("carry", &Loop::carry)
      .def_ro("reverse", &Loop::reverse);
  nb::class_<Op>(module, "Op")
      .def(nb::init<std::string, double, Ids, Ids, std::int64_t, bool, std::optional<Loop>>(), "name"_a = "",
           "seconds"_a = 0.0, "inputs"_a = nb::tuple(), "outputs"_a = nb::tuple(), nb::kw_only(),
           "workspace_bytes"_a = 0, "once"_a = false, "loop"_a = nb::none())
      .def_rw("name", &Op::name)
      .def_rw("seconds", &Op::seconds)
      .def_rw("inputs", &Op::inputs)
      .def_rw("outputs", &Op::outputs)
      .def_rw("workspace_bytes", &Op::workspace_bytes)
      .def_rw("once", &Op::once)
      .def_ro("loop", &Op::loop);
  nb::class_<Tier>(module, "Tier")
      .def(nb::init<std::string, std::int64_t, double, double, double, double>(), "name"_a, "capacity_bytes"_a,
           "write_bytes_per_second"_a, "read_bytes_per_second"_a, "write_latency_seconds"_a = 0.0,
           "read_latency_seconds"_a = 0.0)
      .def_rw("name", &Tier::name)
      .def_rw("capacity_bytes", &Tier::capacity_bytes)
      .def_rw("write_bytes_per_second", &Tier::write_bytes_per_second)
      .def_rw("read_bytes_per_second", &Tier::read_bytes_per_second)
      .def_rw("write_latency_seconds", &Tier::write_latency_seconds)
      .def_rw("read_latency_seconds", &Tier::read_latency_seconds)
      .def_rw("compute_seconds_per_byte", &Tier::compute_seconds_per_byte);
}

void bind_plans(nb::module_& module) {
  nb::class_<PlanStep> step(module, "PlanStep");
  nb::enum_<PlanStep::Kind>(step, "Kind")
      .value("run", PlanStep::Kind::run)
      .value("offload", PlanStep::Kind::offload)
      .value("prefetch", PlanStep::Kind::prefetch);
  step.def(nb::init<PlanStep::Kind, std::int32_t, std::int32_t, std::int32_t>(), "kind"_a, "id"_a, "tier"_a = 0,
           "until"_a = 0)
      .def_ro("kind", &PlanStep::kind)
      .def_ro("id", &PlanStep::id)
      .def_ro("tier", &PlanStep::tier)
      .def_ro("until", &PlanStep::until);
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<std::vector<PlanStep>, std::vector<LoopPlan>>(), "steps"_a = nb::tuple(), "loops"_a = nb::tuple())
      .def_ro("steps", &Plan::steps)
      .def_ro("loops", &Plan::loops)
      .def_static("load", &Plan::load, "path"_a)
      .def("save", &Plan::save, "path"_a)
      .def("to_json", [](const Plan& plan) { return to_json(plan); });
  nb::class_<LoopPlan>(module, "LoopPlan")
      .def(nb::init<OpId, std::vector<std::int64_t>, Plan>(), "op"_a, "segments"_a, "body"_a)
      .def_ro("op", &LoopPlan::op)
      .def_ro("segments", &LoopPlan::segments)
      .def_ro("body", &LoopPlan::body);
}

void bind_simulator(nb::module_& module) {
  nb::class_<Simulation>(module, "Simulation")
      .def_ro("peak_bytes", &Simulation::peak_bytes)
      .def_ro("peak_step", &Simulation::peak_step)
      .def_ro("seconds", &Simulation::seconds)
      .def_ro("rerun_seconds", &Simulation::rerun_seconds)
      .def_ro("stall_seconds", &Simulation::stall_seconds);
  module.def("simulate", &simulate, "graph"_a, "plan"_a, nb::call_guard<nb::gil_scoped_release>());
  module.def("plain_plan", &plain_plan, "graph"_a);
}

}  // namespace

void bind_graph(nb::module_& module) {
  bind_values(module);
  bind_ops(module);
  // Each read of a list makes a new Python list of copies: build the lists in Python and pass them in.
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<std::vector<Value>, std::vector<Op>, Ids, std::vector<Tier>, std::optional<OpId>>(),
           "values"_a = nb::tuple(), "ops"_a = nb::tuple(), "results"_a = nb::tuple(), "tiers"_a = nb::tuple(),
           nb::kw_only(), "backward"_a = nb::none())
      .def_rw("values", &Graph::values, nb::rv_policy::copy)
      .def_rw("ops", &Graph::ops, nb::rv_policy::copy)
      .def_rw("results", &Graph::results)
      .def_rw("tiers", &Graph::tiers, nb::rv_policy::copy)
      .def_rw("backward", &Graph::backward, nb::for_setter(nb::arg().none()))
      .def("validate", &Graph::validate)
      .def_static("load", &Graph::load, "path"_a)
      .def("save", &Graph::save, "path"_a)
      .def("to_json", [](const Graph& graph) { return to_json(graph); });
  bind_plans(module);
  bind_simulator(module);
}

}  // namespace lowtide::python
