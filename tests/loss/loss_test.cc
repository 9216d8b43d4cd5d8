#include "lowtide/loss.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <gtest/gtest.h>

namespace lowtide {
namespace {

at::Tensor wave(std::int64_t rows) { return at::arange(rows * 8, at::kFloat).sin().view({rows, 8}).requires_grad_(); }

TEST(LinearCrossEntropy, EqualsThePlainLoss) {
  const at::Tensor labels = at::arange(20, at::kLong).remainder(7);
  const at::Tensor hidden = wave(20), weight = wave(7), plain_hidden = wave(20), plain_weight = wave(7);
  const at::Tensor loss = linear_cross_entropy(hidden, weight, labels, {.ignore_index = 2, .slice_tokens = 6});
  const at::Tensor plain =
      at::cross_entropy_loss(plain_hidden.mm(plain_weight.t()), labels, {}, at::Reduction::Mean, 2);
  loss.backward();
  plain.backward();
  EXPECT_TRUE(loss.allclose(plain));
  EXPECT_TRUE(hidden.grad().allclose(plain_hidden.grad(), 0, 1e-6));
  EXPECT_TRUE(weight.grad().allclose(plain_weight.grad(), 0, 1e-6));
}

TEST(LinearCrossEntropy, RefusesBadInput) {
  EXPECT_THROW((void)linear_cross_entropy(wave(3), wave(7), at::arange(4, at::kLong)), std::invalid_argument);
  EXPECT_THROW((void)linear_cross_entropy(wave(9), wave(7), at::arange(9, at::kLong)), std::out_of_range);
}

}  // namespace
}  // namespace lowtide
