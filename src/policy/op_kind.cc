#include <unordered_map>

#include "policy/support.h"

namespace lowtide {
namespace {

// "aten::addmm.out" and "aten.addmm.default" both give "addmm". Other names come back whole.
std::string_view base_name(std::string_view op) {
  for (const std::string_view prefix : {"aten::", "aten."}) {
    if (op.starts_with(prefix)) return op.substr(prefix.size(), op.find('.', prefix.size()) - prefix.size());
  }
  return op;
}

std::unordered_map<std::string_view, OpKind> make_kinds() {
  std::unordered_map<std::string_view, OpKind> kinds;
  for (const char* op : {"mm", "addmm", "addmm_", "_addmm_activation", "mv", "addmv", "addmv_", "dot", "vdot", "addbmm",
                         "linear", "mkldnn_linear", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "_weight_int8pack_mm",
                         "_weight_int4pack_mm", "dot_general", "scaled_matmul_wrapper"}) {
    kinds[op] = OpKind::dot;
  }
  for (const char* op : {"bmm", "baddbmm", "baddbmm_", "_grouped_mm", "_scaled_grouped_mm"}) {
    kinds[op] = OpKind::batched_dot;
  }
  for (const char* op : {"convolution", "_convolution", "convolution_overrideable", "mkldnn_convolution",
                         "cudnn_convolution", "cudnn_convolution_transpose", "miopen_convolution", "conv_tbc",
                         "_slow_conv2d_forward", "conv_general_dilated"}) {
    kinds[op] = OpKind::convolution;
  }
  return kinds;
}

}  // namespace

bool is_fused_attention(std::string_view op) {
  const std::string_view name = base_name(op);
  if (name.ends_with("_attention_forward")) return name.starts_with('_');
  return name.starts_with("_scaled_dot_product_") && name.find("backward") == std::string_view::npos &&
         name.find("_math") == std::string_view::npos;
}

OpKind op_kind(std::string_view op, bool has_batch_dims) {
  static const auto kinds = make_kinds();
  if (is_fused_attention(op)) return OpKind::batched_dot;
  const auto found = kinds.find(base_name(op));
  if (found == kinds.end()) return OpKind::other;
  return found->second == OpKind::dot && has_batch_dims ? OpKind::batched_dot : found->second;
}

}  // namespace lowtide
