#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>

namespace lowtide {

struct LossOptions {
  at::Tensor bias;                 // [vocabulary], or undefined.
  std::string reduction = "mean";  // Over the labels that are not ignored; or "sum", or "none".
  std::int64_t ignore_index = -100;
  double label_smoothing = 0;
  double logit_scale = 1;
  std::optional<double> soft_cap;            // Turns the scaled logits z into soft_cap * tanh(z / soft_cap).
  std::optional<std::int64_t> slice_tokens;  // By default, from the room that the open step's budget leaves.
};

// The cross-entropy of linear(hidden, weight, bias) against `labels`, computed a slice of tokens at a time, so that
// whole logits never exist. `hidden` is [..., width], `weight` is [vocabulary, width], and `labels` has the shape of
// `hidden` less its last dimension. The result is float32, or float64 for float64 inputs, and can be differentiated
// once. It equals the plain loss to rounding. Throws std::invalid_argument for bad options and shapes, and
// std::out_of_range for a label outside the vocabulary.
[[nodiscard]] at::Tensor linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight,
                                              const at::Tensor& labels, const LossOptions& options = {});

}  // namespace lowtide
