#include <fnmatch.h>

#include <algorithm>
#include <set>
#include <stdexcept>
#include <string_view>

#include "base/nearest.h"
#include "policy/module_tree.h"

namespace lowtide {
namespace {

struct NameRow {
  std::string_view ending;  // The last parts of a module's path inside its block.
  std::string_view name;
  std::string_view sibling = {};  // If given, the module must have one of this name.
};

// The first row that matches counts.
const std::vector<NameRow>& name_table() {
  static const std::vector<NameRow> table{
      // ESM, BERT and its relatives; DINOv2.
      {"query", "query_proj"},
      {"key", "key_proj"},
      {"value", "value_proj"},
      {"attention.output.dense", "out_proj"},
      {"crossattention.output.dense", "out_proj"},
      {"intermediate.dense", "mlpwi"},
      {"output.dense", "mlpwo"},
      // DistilBERT.
      {"q_lin", "query_proj"},
      {"k_lin", "key_proj"},
      {"v_lin", "value_proj"},
      {"out_lin", "out_proj"},
      {"ffn.lin1", "mlpwi"},
      {"ffn.lin2", "mlpwo"},
      // GPT-2.
      {"c_attn", "kv_proj", "q_attn"},
      {"c_attn", "qkv_proj"},
      {"q_attn", "query_proj"},
      {"mlp.c_fc", "mlpwi"},
      {"mlp.c_proj", "mlpwo"},
      {"c_proj", "out_proj", "c_attn"},
      // Llama and its relatives, with Phi-3's fused layers.
      {"q_proj", "query_proj"},
      {"k_proj", "key_proj"},
      {"v_proj", "value_proj"},
      {"qkv_proj", "qkv_proj"},
      {"o_proj", "out_proj"},
      {"gate_proj", "mlpwi_0"},
      {"up_proj", "mlpwi_1", "gate_proj"},
      {"up_proj", "mlpwi"},
      {"gate_up_proj", "mlpwi"},
      {"down_proj", "mlpwo"},
      // ViT, CLIP, BART, OPT and Whisper, beside the rows above; timm.
      {"out_proj", "out_proj", "v_proj"},
      {"fc1", "mlpwi", "fc2"},
      {"fc2", "mlpwo", "fc1"},
      {"attn.qkv", "qkv_proj"},
      {"attn.proj", "out_proj"},
      // T5.
      {"q", "query_proj", "o"},
      {"k", "key_proj", "o"},
      {"v", "value_proj", "o"},
      {"o", "out_proj", "v"},
      {"DenseReluDense.wi", "mlpwi"},
      {"DenseReluDense.wi_0", "mlpwi_0"},
      {"DenseReluDense.wi_1", "mlpwi_1"},
      {"DenseReluDense.wo", "mlpwo"},
      // GPT-NeoX, Falcon and BLOOM.
      {"query_key_value", "qkv_proj"},
      {"dense", "out_proj", "query_key_value"},
      {"dense_h_to_4h", "mlpwi"},
      {"dense_4h_to_h", "mlpwo"},
      // torch.nn's transformer layers. Their attention calls no modules.
      {"linear1", "mlpwi", "self_attn"},
      {"linear2", "mlpwo", "self_attn"},
  };
  return table;
}

std::string parent_of(const std::string& path) {
  const std::size_t dot = path.rfind('.');
  return dot == std::string::npos ? "" : path.substr(0, dot);
}

// The path as it was before anything was wrapped, with a dot in front. Empty for a wrapped module itself: its wrapper
// stands for it.
std::string plain_path(const std::string& path) {
  std::string plain;
  for (std::size_t start = 0; start < path.size();) {
    const std::size_t end = std::min(path.find('.', start), path.size());
    const std::string part = path.substr(start, end - start);
    if (!is_wrapped_child(part)) {
      plain += "." + part;
    } else if (end == path.size()) {
      return {};
    }
    start = end + 1;
  }
  return plain;
}

bool is_inside(std::string path, const std::set<std::string>& blocks) {
  while (!path.empty()) {
    path = parent_of(path);
    if (blocks.contains(path)) return true;
  }
  return false;
}

std::map<std::string, std::string> built_in_names(const ModuleTree& modules) {
  const std::vector<std::string> found = find_blocks(modules);
  const std::set<std::string> blocks(found.begin(), found.end());
  std::set<std::string> paths;
  for (const ModuleInfo& module : modules) paths.insert(plain_path(module.path));

  std::map<std::string, std::string> names;
  for (const ModuleInfo& module : modules) {
    if (!blocks.empty() && !is_inside(module.path, blocks)) continue;
    const std::string path = plain_path(module.path);
    const auto row = std::ranges::find_if(name_table(), [&](const NameRow& row) {
      return path.ends_with(row.ending) && path[path.size() - row.ending.size() - 1] == '.' &&
             (row.sibling.empty() || paths.contains(parent_of(path) + "." + std::string(row.sibling)));
    });
    if (row != name_table().end()) names[module.path] = row->name;
  }
  return names;
}

bool matches(const std::string& pattern, const std::string& path) {
  const std::string ending = "*." + pattern;
  for (const std::string& spelling : {"." + path, plain_path(path)}) {
    if (fnmatch(ending.c_str(), spelling.c_str(), 0) == 0) return true;
    // "*.fc" also stands for an "fc" at the top.
    if (pattern.starts_with("*.") && fnmatch(pattern.c_str(), spelling.c_str(), 0) == 0) return true;
  }
  return false;
}

[[noreturn]] void refuse(const std::string& pattern, const ModuleTree& modules) {
  // The pattern is held against as many last parts of each path as it has itself.
  const std::string wanted = pattern.substr(std::min(pattern.find_first_not_of("*."), pattern.size()));
  const auto dots = std::ranges::count(wanted, '.');
  std::set<std::string> endings;
  for (const ModuleInfo& module : modules) {
    std::string ending = module.path;
    for (auto extra = std::ranges::count(ending, '.') - dots; extra > 0; --extra) ending.erase(0, ending.find('.') + 1);
    if (!ending.empty()) endings.insert(ending);
  }
  throw std::invalid_argument(
      "The pattern \"" + pattern + "\" in names= matches no module. " +
      (endings.empty() ? "The model has no submodules"
                       : "The nearest paths end in " + nearest_names(wanted, {endings.begin(), endings.end()})) +
      ". A pattern is a path or its last parts, and * stands for any text.");
}

}  // namespace

std::map<std::string, std::string> tensor_names(const ModuleTree& modules, const std::vector<NamePattern>& patterns) {
  std::map<std::string, std::string> names = built_in_names(modules);
  std::vector<NamePattern> shortest_first = patterns;
  std::ranges::stable_sort(shortest_first, {}, [](const NamePattern& entry) { return entry.first.size(); });
  for (const auto& [pattern, name] : shortest_first) {
    if (name.empty()) throw std::invalid_argument("The pattern \"" + pattern + "\" in names= has an empty name.");
    bool matched = false;
    for (const ModuleInfo& module : modules) {
      if (module.path.empty() || !matches(pattern, module.path)) continue;
      names[module.path] = name;
      matched = true;
    }
    if (!matched) refuse(pattern, modules);
  }
  return names;
}

}  // namespace lowtide
