#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "lowtide/budget_error.h"
#include "lowtide/bytes.h"

namespace nb = nanobind;

namespace lowtide::python {
namespace {

void translate_budget_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BudgetError& error) {
    nb::dict parts;
    for (const MemoryPart& part : error.parts()) parts[part.name.c_str()] = part.bytes;
    const nb::object type = nb::module_::import_("lowtide._errors").attr("BudgetError");
    PyErr_SetObject(type.ptr(), type(error.what(), error.budget_bytes(), error.floor_bytes(), parts).ptr());
  }
}

void raise_budget_error(std::int64_t budget_bytes, std::int64_t floor_bytes,
                        const std::vector<std::pair<std::string, std::int64_t>>& sizes, const std::string& place,
                        const std::string& advice) {
  std::vector<MemoryPart> parts;
  parts.reserve(sizes.size());
  for (const auto& [name, bytes] : sizes) parts.push_back({name, bytes});
  throw BudgetError(budget_bytes, floor_bytes, std::move(parts), place, advice);
}

}  // namespace

void bind_base(nb::module_& module) {
  nb::register_exception_translator(translate_budget_error);
  module.def("raise_budget_error", &raise_budget_error);
  module.def("parse_bytes", &parse_bytes);
  module.def("parse_budget", &parse_budget);
  module.def("format_bytes", &format_bytes);
}

}  // namespace lowtide::python
