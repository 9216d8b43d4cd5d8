#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "xla/bundle.h"
#include "xla/precedence.h"

namespace nb = nanobind;

namespace lowtide::python {
namespace {

void translate_file_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
  }
}

}  // namespace

void bind_xla(nb::module_& parent) {
  using namespace lowtide::xla;
  using Texts = std::vector<std::string>;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::register_exception_translator(translate_file_error);
  nb::module_ module = parent.def_submodule("xla");

  nb::class_<FlagCatalog>(module, "FlagCatalog").def("names", &FlagCatalog::names);
  module.def("read_jaxlib_catalog", &read_jaxlib_catalog);
  module.def("read_compile_options", [](const nb::bytes& bytes) {
    return read_compile_options({bytes.c_str(), bytes.size()});
  });

  nb::class_<CheckedFlags>(module, "CheckedFlags")
      .def_ro("flags", &CheckedFlags::flags)
      .def_ro("warnings", &CheckedFlags::warnings);
  nb::class_<ExportFlags>(module, "ExportFlags")
      .def_ro("platforms", &ExportFlags::platforms)
      .def_ro("flags", &ExportFlags::flags)
      .def_ro("warnings", &ExportFlags::warnings);
  module.def("format_flag", &format_flag);
  module.def("effective_flags", &effective_flags);
  module.def("flags_to_store",
             [](const Texts& platforms, const std::vector<std::pair<std::string, Texts>>& given, const Texts& own,
                const Texts& environment, bool persist, const FlagCatalog& catalog) {
               return flags_to_store({platforms, given, own, environment, persist}, catalog);
             });

  nb::class_<Bundle>(module, "Bundle").def_ro("manifest", &Bundle::manifest).def_ro("flags", &Bundle::flags);
  module.def("check_destination", &check_destination);
  module.def("read_bundle", &read_bundle, WithoutGil());
  module.def(
      "publish_bundle",
      [](const std::filesystem::path& draft, const std::filesystem::path& path, const std::string& description,
         const ExportFlags& stored, const std::vector<std::int64_t>& device_ids, bool use_shardy) {
        publish_bundle(draft, path, description, {device_ids, use_shardy}, stored.flags);
      },
      WithoutGil());
}

}  // namespace lowtide::python
