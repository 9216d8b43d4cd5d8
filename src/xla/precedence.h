#pragma once

// Which flags an export stores, and which a load compiles with.

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "xla/flags.h"

namespace lowtide::xla {

struct ExportRequest {
  std::vector<std::string> platforms;                                            // In any letter case.
  std::vector<std::pair<std::string, std::vector<std::string>>> platform_flags;  // As the user wrote them.
  std::vector<std::string> function_flags;  // What the function is compiled with anywhere.
  std::vector<std::string> environment;     // The words of XLA_FLAGS, which are not stored.
  bool persist = true;
};

struct ExportFlags {
  std::vector<std::string> platforms;  // In lower case, in the given order, each once.
  std::map<std::string, Flags> flags;  // One entry for each platform.
  std::vector<std::string> warnings;
};

// Throws std::invalid_argument for a bad platform or flag, and for a request that would lose a flag.
[[nodiscard]] ExportFlags flags_to_store(const ExportRequest& request, const FlagCatalog& catalog);

// `overrides` over `stored` over `environment`, with lists merged. Of the environment, only the lists that the others
// would replace appear: XLA reads the rest by itself. A stored flag is left out, with a warning, if it names a path or
// if this jaxlib cannot take it. Throws std::invalid_argument for a bad override.
[[nodiscard]] CheckedFlags effective_flags(const Flags& stored, const std::vector<std::string>& overrides,
                                           const std::vector<std::string>& environment, const std::string& platform,
                                           const FlagCatalog& catalog);

}  // namespace lowtide::xla
