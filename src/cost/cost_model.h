#pragma once

// Predicts how long an op takes from its operations and bytes, for steps that are planned without being run.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lowtide {

// The rates that kernels reach, which are below the maker's peak figures.
struct DeviceProfile {
  std::string name;
  bool is_gpu = false;
  std::optional<std::int64_t> memory_bytes;

  // Operations a second in matrix products, by precision, and in all other ops.
  double f64_flops = 0;
  double f32_flops = 0;
  double tf32_flops = 0;
  double f16_flops = 0;
  double pointwise_flops = 0;

  double bytes_per_second = 0;
  double launch_seconds = 0;

  // To where tensors are offloaded, each way: the host from a GPU, a solid-state disk from a CPU.
  double link_bytes_per_second = 0;
  double link_latency_seconds = 0;
};

// "cpu" is this machine's, by its cores and vector width: nothing is timed, so plans can be repeated. The other names
// are GPUs, in any case. Throws std::invalid_argument, with the names, for an unknown one.
[[nodiscard]] DeviceProfile device_profile(std::string_view name);
[[nodiscard]] std::vector<std::string> device_profile_names();
// The profile for a driver's description, such as "NVIDIA A100-SXM4-40GB", if there is one.
[[nodiscard]] std::optional<DeviceProfile> find_device_profile(std::string_view description);

struct OpWork {
  std::string op;             // An aten op or a JAX primitive.
  std::int64_t elements = 0;  // Of a product's or convolution's output; otherwise of the op's largest tensor.
  double contracted = 0;      // How many terms a product or convolution sums for each element; otherwise zero.
  std::int64_t bytes = 0;     // Read and written. Zero for a view, or for an op that is fused into its neighbours.
  int element_bytes = 4;      // Of the inputs.
  bool tf32 = false;          // Whether float32 products may use tensor cores, as they do by default in JAX.
};

[[nodiscard]] double op_flops(const OpWork& work);
[[nodiscard]] double op_seconds(const DeviceProfile& device, const OpWork& work);

}  // namespace lowtide
