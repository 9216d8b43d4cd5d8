#include "lowtide/report.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "policy/support.h"
#include "report/json.h"
#include "report/timeline.h"
#include "report/views.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace lowtide::python {
namespace {

void bind_saved_tensor(nb::module_& module) {
  nb::class_<SavedTensor>(module, "SavedTensor", "A tensor that the backward pass needs, and what became of it.")
      .def(
          "__init__",
          [](SavedTensor* self, const std::string& name, const std::string& path, const std::string& op,
             std::int64_t bytes, std::string_view placement) {
            new (self) SavedTensor{name, path, op, bytes, parse_placement(placement)};
          },
          "name"_a = "", "module"_a = "", "op"_a = "", "bytes"_a = 0, "placement"_a = "device")
      .def_ro("name", &SavedTensor::name)
      .def_ro("module", &SavedTensor::module)
      .def_ro("op", &SavedTensor::op)
      .def_ro("bytes", &SavedTensor::bytes)
      .def_prop_ro(
          "placement", [](const SavedTensor& self) { return placement_name(self.placement); },
          R"("device", "offload" or "remat".)")
      .def("__repr__", [](const SavedTensor& self) {
        return nb::str("SavedTensor(name={!r}, module={!r}, op={!r}, bytes={}, placement={!r})")
            .format(self.name, self.module, self.op, self.bytes, placement_name(self.placement));
      });
}

nb::dict get_parts(const Report& report) {
  nb::dict parts;
  for (const MemoryPart& part : report.parts) parts[part.name.c_str()] = part.bytes;
  return parts;
}

void set_parts(Report& report, const nb::dict& parts) {
  report.parts.clear();
  for (const auto& [name, bytes] : parts)
    report.parts.push_back({nb::cast<std::string>(name), nb::cast<std::int64_t>(bytes)});
}

}  // namespace

void bind_report(nb::module_& module) {
  bind_saved_tensor(module);
  const auto none = nb::for_setter(nb::arg().none());
  // Reading a list or `parts` gives a copy: assign whole ones.
  nb::class_<Report>(module, "Report", "The latest step of a run. What was not measured is None.")
      .def(nb::init<>())
      .def_rw("budget_bytes", &Report::budget_bytes, none)
      .def_rw("peak_bytes", &Report::peak_bytes)
      .def_rw("predicted_peak_bytes", &Report::predicted_peak_bytes, none)
      .def_prop_rw("parts", &get_parts, &set_parts)
      .def_rw("kept_bytes", &Report::kept_bytes)
      .def_rw("recomputed_bytes", &Report::recomputed_bytes)
      .def_rw("offloaded_bytes", &Report::offloaded_bytes)
      .def_rw("step_seconds", &Report::step_seconds, none)
      .def_rw("recompute_seconds", &Report::recompute_seconds, none)
      .def_rw("wait_seconds", &Report::wait_seconds, none)
      .def_rw("write_bytes_per_second", &Report::write_bytes_per_second, none)
      .def_rw("steps", &Report::steps)
      .def_rw("searches", &Report::searches)
      .def_rw("tensors", &Report::tensors, nb::rv_policy::copy)
      .def_rw("notes", &Report::notes)
      .def_rw("graph", &Report::graph)
      .def_rw("plan", &Report::plan)
      .def("save", &Report::save, "path"_a, nb::call_guard<nb::gil_scoped_release>(),
           "The file's ending chooses the view: .html, .trace.json (for Perfetto), .json or .txt.")
      .def("__str__", &Report::to_string)
      .def("__repr__", &Report::to_string)
      .def("_repr_html_", &report_to_frame, nb::call_guard<nb::gil_scoped_release>())
      .def("__getstate__", &report_to_json)
      .def("__setstate__", [](Report* self, std::string_view text) { new (self) Report(report_from_json(text)); });
  module.def("report_of_plan", &report_of_plan, "graph"_a, "plan"_a);
  module.def("report_from_json", &report_from_json);
}

}  // namespace lowtide::python
