#pragma once

#include <string_view>

#include "lowtide/placement.h"

namespace lowtide {

// "device", "offload" or "remat". Parsing throws std::invalid_argument, with the nearest word, for anything else.
[[nodiscard]] std::string_view placement_name(Placement placement);
[[nodiscard]] Placement parse_placement(std::string_view word);

}  // namespace lowtide
