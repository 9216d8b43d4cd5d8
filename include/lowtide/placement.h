#pragma once

#include <cstdint>

namespace lowtide {

// Where a tensor waits between the forward and the backward pass.
enum class Placement : std::uint8_t { device, offload, remat };

}  // namespace lowtide
