#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

namespace lowtide {

// One module of a model. Containers that cannot be called have the class "ModuleList", whatever their real one.
struct ModuleInfo {
  std::string path;  // Such as "encoder.layer.0". The root's is empty.
  std::string class_name;
};

// All modules of a model, each after its parent, the root first.
using ModuleTree = std::vector<ModuleInfo>;

// The paths of the repeated blocks, in order; none is inside another. Of stages that hold blocks, the blocks are taken.
// A flat sequence of plain layers is one block. Empty if the model has no such structure.
[[nodiscard]] std::vector<std::string> find_blocks(const ModuleTree& modules);

// A shell-style pattern, for a whole path or for its last parts, and the name that it gives.
using NamePattern = std::pair<std::string, std::string>;

// From a module's path to the name of its output: by `patterns`, of which the longest match counts, and then by the
// built-in table. Throws std::invalid_argument, with the nearest paths, for a pattern that matches no module.
[[nodiscard]] std::map<std::string, std::string> tensor_names(const ModuleTree& modules,
                                                              const std::vector<NamePattern>& patterns);

// Whether a child of this name is the module that its parent merely wraps, as torch.compile and FSDP do.
[[nodiscard]] bool is_wrapped_child(const std::string& name);

}  // namespace lowtide
