#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lowtide {

// The `count` candidates that are closest to `word` in spelling, quoted and joined by commas, for error messages.
[[nodiscard]] std::string nearest_names(std::string_view word, std::vector<std::string> candidates,
                                        std::size_t count = 3);

}  // namespace lowtide
