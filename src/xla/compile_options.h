#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "xla/flags.h"

namespace lowtide::xla {

struct BuildOptions {
  std::vector<std::int64_t> device_ids;  // A mesh's devices in flattened order; empty without a mesh.
  bool use_shardy = true;
};

// A serialized xla.CompileOptionsProto, with the flags in env_option_overrides.
[[nodiscard]] std::string write_compile_options(const BuildOptions& build, const Flags& flags);

// Orbax's CompileOptionsProtoMap, from serialized CompileOptionsProtos by platform.
[[nodiscard]] std::string write_compile_options_map(const std::map<std::string, std::string>& options);

// The flags of a serialized CompileOptionsProto from any writer. Throws std::invalid_argument if it is malformed.
[[nodiscard]] Flags read_compile_options(std::string_view bytes);

}  // namespace lowtide::xla
