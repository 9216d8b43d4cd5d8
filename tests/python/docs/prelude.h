#pragma once

// What the manual's C++ examples assume that the reader has.

#include <torch/nn/modules/container/sequential.h>
#include <torch/optim/adamw.h>

#include <iostream>
#include <memory>
#include <vector>

struct Model : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input);
};

extern std::shared_ptr<Model> model, block;
extern torch::nn::Sequential layers;
extern torch::optim::AdamW optimizer;
extern std::vector<at::Tensor> batches;
extern at::Tensor x, h, hidden, weight, bias, labels;
