#pragma once

// Pieces of text that the views share.

#include <string>
#include <string_view>
#include <vector>

namespace lowtide {

using Row = std::vector<std::string>;

// Lines of aligned columns, indented by two spaces. `alignment` has 'l' or 'r' for each column. Control characters in
// a cell are escaped, so that a name cannot break a line or steer a terminal.
[[nodiscard]] std::string format_table(const std::vector<Row>& rows, std::string_view alignment);

// Such as "12.3 ms".
[[nodiscard]] std::string format_seconds(double seconds);
[[nodiscard]] std::string format_fixed(double number, int decimals);
// The share that `part` is of `whole`, such as "45%".
[[nodiscard]] std::string format_share(double part, double whole);

// "layers.3.mlp" gives "layers.*.mlp", which is the same for every block.
[[nodiscard]] std::string without_indices(std::string_view path);

}  // namespace lowtide
