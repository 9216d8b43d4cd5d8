#pragma once

#include <string>
#include <string_view>

#include "lowtide/graph.h"

namespace lowtide {

// A user's text for a message: quoted, escaped, and cut short if long.
[[nodiscard]] std::string quote(std::string_view text);

// Such as `ops[3] "matmul"`.
[[nodiscard]] std::string describe_op(const Graph& graph, OpId op);
[[nodiscard]] std::string describe_value(const Graph& graph, ValueId value);

}  // namespace lowtide
