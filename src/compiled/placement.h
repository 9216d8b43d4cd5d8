#pragma once

#include <cstdint>

#include "lowtide/placement.h"

namespace lowtide {

// What becomes of a value in a compiled step when a policy asks for `wanted`. One that is too small to offload stays,
// and a device that cannot offload recomputes instead.
[[nodiscard]] constexpr Placement nearest_placement(Placement wanted, std::int64_t bytes, bool device_offloads) {
  // Some compilers reject the copy of a value of a few elements, and offloading one gains nothing.
  constexpr std::int64_t smallest_offload_bytes = 128;
  if (wanted != Placement::offload) return wanted;
  if (bytes < smallest_offload_bytes) return Placement::device;
  return device_offloads ? Placement::offload : Placement::remat;
}

}  // namespace lowtide
