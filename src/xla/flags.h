#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "xla/catalog.h"

namespace lowtide::xla {

using FlagValue = std::variant<bool, std::int64_t, double, std::string>;
using Flags = std::map<std::string, FlagValue>;  // By name, without dashes.

struct CheckedFlags {
  Flags flags;
  std::vector<std::string> warnings;  // Whole sentences, each of which the user must see.
};

// "cpu", "cuda", "rocm" or "tpu", from any letter case. Throws std::invalid_argument for anything else.
[[nodiscard]] std::string parse_platform(std::string_view text);

// Reads flags written as "--name=value", each into the type that `catalog` gives it. A repeated list gains items, and
// any other repeated flag keeps its last value. A name that `catalog` cannot judge is typed by its value's looks, with
// a warning. `platform` comes from parse_platform, or is empty for any. Throws std::invalid_argument for a malformed
// flag, an unknown name and a value of the wrong type.
[[nodiscard]] CheckedFlags parse_flags(const std::vector<std::string>& texts, std::string_view platform,
                                       const FlagCatalog& catalog);

// Lays `overrides` over `base`. A list gains the items that it lacks, except that an empty one clears it.
[[nodiscard]] Flags merge_flags(Flags base, const Flags& overrides, const FlagCatalog& catalog);

// The text that parse_flags reads back as this flag.
[[nodiscard]] std::string format_flag(const std::string& name, const FlagValue& value);

// "bool", "int", "float" or "string".
[[nodiscard]] std::string_view type_name(const FlagValue& value);

}  // namespace lowtide::xla
