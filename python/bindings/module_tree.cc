#include "policy/module_tree.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace lowtide::python {
namespace {

using Pairs = std::vector<std::pair<std::string, std::string>>;

ModuleTree to_tree(const Pairs& pairs) {
  ModuleTree tree;
  for (const auto& [path, class_name] : pairs) tree.push_back({path, class_name});
  return tree;
}

}  // namespace

void bind_module_tree(nanobind::module_& module) {
  module.def("find_blocks", [](const Pairs& modules) { return find_blocks(to_tree(modules)); });
  module.def("tensor_names",
             [](const Pairs& modules, const Pairs& patterns) { return tensor_names(to_tree(modules), patterns); });
}

}  // namespace lowtide::python
