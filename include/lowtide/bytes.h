#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lowtide {

// Reads "6GiB", "6 GB", "1.5g" or "4096". KB to TB are powers of 1,000; KiB to TiB and K to T are powers of 1,024.
// Throws std::invalid_argument for anything else, and for a size that is not positive.
[[nodiscard]] std::int64_t parse_bytes(std::string_view text);

// Also reads "80%" of `available_bytes`, and "auto", which is all of it less a margin.
[[nodiscard]] std::int64_t parse_budget(std::string_view text, std::int64_t available_bytes);

// A size for people to read, such as "1.50 GiB".
[[nodiscard]] std::string format_bytes(std::int64_t bytes);

}  // namespace lowtide
