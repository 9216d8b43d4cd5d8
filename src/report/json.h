#pragma once

#include <string>
#include <string_view>

#include "lowtide/report.h"

namespace lowtide {

// Version 1 of "lowtide-report", with the graph and the plan inside, each as in its own file.
[[nodiscard]] std::string report_to_json(const Report& report);
// Throws std::invalid_argument, with the place, for anything else.
[[nodiscard]] Report report_from_json(std::string_view text);

}  // namespace lowtide
