#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "cost/cost_model.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace lowtide::python {

void bind_cost(nb::module_& module) {
  nb::class_<DeviceProfile>(module, "DeviceProfile")
      .def_ro("name", &DeviceProfile::name)
      .def_ro("is_gpu", &DeviceProfile::is_gpu)
      .def_ro("memory_bytes", &DeviceProfile::memory_bytes)
      .def_ro("link_bytes_per_second", &DeviceProfile::link_bytes_per_second)
      .def_ro("link_latency_seconds", &DeviceProfile::link_latency_seconds)
      .def(
          "op_seconds",
          [](const DeviceProfile& self, const std::string& op, std::int64_t elements, std::int64_t bytes,
             double contracted, int element_bytes, bool tf32) {
            return op_seconds(self, {op, elements, contracted, bytes, element_bytes, tf32});
          },
          "op"_a, nb::kw_only(), "elements"_a, "bytes"_a, "contracted"_a = 0.0, "element_bytes"_a = 4,
          "tf32"_a = false);
  module.def("device_profile", &device_profile);
  module.def("find_device_profile", &find_device_profile);
}

}  // namespace lowtide::python
