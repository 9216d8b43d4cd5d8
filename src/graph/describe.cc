#include "graph/describe.h"

#include "graph/json_file.h"

namespace lowtide {
namespace {

std::string describe(const char* list, int index, const std::string& name) {
  return list + ("[" + std::to_string(index) + "]") + (name.empty() ? "" : " " + quote(name));
}

}  // namespace

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 120;
  return dump_json(Json(text.substr(0, kLongest))) + (text.size() > kLongest ? "..." : "");
}

std::string describe_op(const Graph& graph, OpId op) { return describe("ops", op, graph.ops[op].name); }

std::string describe_value(const Graph& graph, ValueId value) {
  return describe("values", value, graph.values[value].name);
}

}  // namespace lowtide
