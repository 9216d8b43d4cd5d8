#include "lowtide/policy.h"

#include <gmock/gmock.h>
#include <rapidcheck.h>

#include "base/placement_words.h"
#include "policy/support.h"

namespace lowtide {
namespace {

using namespace policies;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

const std::vector<TensorInfo>& samples() {
  static const std::vector<TensorInfo> tensors{
      {.kind = OpKind::other}, {.kind = OpKind::dot}, {.kind = OpKind::batched_dot},     {.kind = OpKind::convolution},
      {.name = "a"},           {.name = "b"},         {.name = "a", .kind = OpKind::dot}};
  return tensors;
}

// One letter for each sample: device, offload, remat, or a dash for no answer.
std::string answers(const Policy& policy) {
  std::string letters;
  for (const TensorInfo& tensor : samples()) {
    const auto placement = policy.place(tensor);
    letters += placement ? placement_name(*placement)[0] : '-';
  }
  return letters;
}

std::string names_at(const Policy& policy, Placement placement) {
  std::string names;
  for (const std::string& name : custom_keys()) {
    if (policy.place({.name = name}) == placement) names += (names.empty() ? "" : " ") + name;
  }
  return names;
}

auto refuses_with(const std::string& text) { return testing::ThrowsMessage<std::invalid_argument>(HasSubstr(text)); }

TEST(Policy, JaxPoliciesKeepWhatJaxDocuments) {
  EXPECT_EQ(answers(everything_saveable()), "ddddddd");
  EXPECT_EQ(answers(nothing_saveable()), "rrrrrrr");
  EXPECT_EQ(answers(dots_saveable()), "rdddrrd");
  EXPECT_EQ(answers(dots_with_no_batch_dims_saveable()), "rdrrrrd");
  EXPECT_EQ(answers(offload_dot_with_no_batch_dims()), "rorrrro");
  EXPECT_EQ(answers(save_only_these_names({"a"})), "rrrrdrd");
  EXPECT_EQ(answers(save_any_names_but_these({"a"})), "rrrrrdr");
  EXPECT_EQ(answers(save_anything_except_these_names({"a"})), "ddddrdr");
  EXPECT_EQ(answers(save_and_offload_only_these_names({{"a"}, {"b"}})), "rrrrdod");
}

TEST(Policy, AMappingAnswersOnlyForItsNames) {
  const Policy mapping(std::map<std::string, Placement>{{"a", Placement::remat}});
  EXPECT_EQ(answers(mapping), "----r-r");
  EXPECT_EQ(answers(save_from_both_policies(mapping, mapping)), "----r-r");
}

TEST(Policy, InAUnionTheListedNameDecidesAndThenOffloading) {
  EXPECT_EQ(answers(save_from_both_policies(offload_dot_with_no_batch_dims(), save_only_these_names({"a"}))),
            "rorrdrd");
  EXPECT_EQ(answers(save_from_both_policies(dots_saveable(), save_and_offload_only_these_names({{}, {"a"}}))),
            "rdddoro");
  EXPECT_EQ(answers(save_from_both_policies(everything_saveable(), offload_dot_with_no_batch_dims())), "doddddo");
}

TEST(Presets, KeepWhatMaxTextKeeps) {
  const std::string qkv = "query_proj key_proj value_proj qkv_proj kv_proj";
  const std::string mlp = " mlpwi mlpwi_0 mlpwi_1 mlpwo";
  const std::map<std::string, std::string> kept{{"full", ""},
                                                {"save_out_proj", "out_proj"},
                                                {"save_qkv_proj", qkv},
                                                {"save_dot_except_mlp", qkv + " out_proj"},
                                                {"save_dot_except_mlpwi", qkv + " out_proj mlpwo"},
                                                {"save_dot_with_context_except_mlp", qkv + " context out_proj"},
                                                {"minimal", qkv + " out_proj" + mlp},
                                                {"minimal_with_context", qkv + " context out_proj" + mlp},
                                                {"minimal_offloaded", ""},
                                                {"custom", "decoder_layer_input"}};
  for (const auto& [name, expected] : kept) EXPECT_EQ(names_at(preset(name), Placement::device), expected) << name;
  EXPECT_EQ(names_at(preset("minimal_offloaded"), Placement::offload), kept.at("minimal"));
  EXPECT_EQ(names_at(preset("qkv_proj_offloaded"), Placement::offload), "query_proj key_proj value_proj kv_proj");
  for (const std::string& name : custom_keys()) {
    EXPECT_EQ(preset("minimal_with_context_and_quantization").place({.name = name}),
              preset("minimal_flash").place({.name = name}));
  }
  EXPECT_EQ(preset("minimal_with_quantization").place({.name = "quantization"}), Placement::device);
}

TEST(Presets, FullIsNothingSaveableAndNoneIsNoRegion) {
  EXPECT_EQ(preset("full"), nothing_saveable());
  EXPECT_EQ(Policy(), nothing_saveable());
  EXPECT_EQ(answers(preset("none")), "ddddddd");
  for (const std::string& name : preset_names()) {
    EXPECT_EQ(is_none(preset(name)), name == "none");
    EXPECT_EQ(preset(name).offloads(), name.ends_with("_offloaded"));
  }
}

TEST(Policy, MistakesNameTheNearestValidWord) {
  EXPECT_THAT([] { return preset("save_qkv"); }, refuses_with("\"save_qkv_proj\""));
  EXPECT_THAT([] { return custom({{"contxt", Placement::device}}); }, refuses_with("are \"context\""));
  EXPECT_THAT([] { return custom({{"decoder_layer_input", Placement::remat}}); }, refuses_with("cannot be"));
  EXPECT_THAT([] { return offload_dot_with_no_batch_dims("device", "unpinned_host"); },
              refuses_with("be \"pinned_host\""));
  EXPECT_THAT([] { return save_and_offload_only_these_names({{"a"}, {"a"}}); }, refuses_with("\"a\" is listed both"));
  EXPECT_THAT([] { return save_from_both_policies(preset("minimal"), preset("qkv_proj_offloaded")); },
              refuses_with("listed both"));
  EXPECT_THAT([] { return save_only_these_names({""}); }, refuses_with("empty"));
}

TEST(Policy, WarnsOfEachNameThatMatchedNothing) {
  const Policy policy = save_from_both_policies(dots_saveable(), save_only_these_names({"mlpwi", "contxt"}));
  EXPECT_THAT(
      unmatched_names_warning(policy, {"mlpwi", "context"}),
      AllOf(HasSubstr("\"contxt\" matched no"), HasSubstr("are \"context\""), Not(HasSubstr("\"mlpwi\" matched"))));
  EXPECT_EQ(unmatched_names_warning(policy, {"mlpwi", "contxt"}), "");
  EXPECT_EQ(unmatched_names_warning(custom({{"mla_q", Placement::remat}}), {}), "");
}

TEST(Presets, WarnOnlyWhenNoNameMatched) {
  EXPECT_EQ(unmatched_names_warning(preset("minimal"), {"mlpwo"}), "");
  EXPECT_EQ(unmatched_names_warning(preset("full"), {}), "");
  EXPECT_THAT(unmatched_names_warning(preset("minimal"), {"context"}), HasSubstr("acts like \"full\""));
}

Policy random_policy(int depth) {
  const auto names = *rc::gen::container<Names>(
      rc::gen::oneOf(rc::gen::element<std::string>("a", "b", "3:x"), rc::gen::nonEmpty<std::string>()));
  const auto answer = *rc::gen::element(Placement::device, Placement::offload, Placement::remat);
  switch (*rc::gen::inRange(0, depth > 0 ? 7 : 5)) {
    case 0:
      return preset(*rc::gen::element("none", "minimal", "custom"));
    case 1:
      return save_any_names_but_these(names);
    case 2:
      return offload_dot_with_no_batch_dims();
    case 3:
      return save_only_these_names(names);
    case 4:
      return Policy(
          [answer](const TensorInfo& tensor) { return tensor.name.empty() ? std::nullopt : std::optional(answer); });
    default:
      return save_from_both_policies(random_policy(depth - 1), random_policy(depth - 1));
  }
}

TEST(Encoding, LosesNothing) {
  EXPECT_TRUE(rc::check([] {
    const Policy policy = random_policy(3);
    const EncodedPolicy encoded = encode_policy(policy);
    const Policy decoded = decode_policy(encoded.text, [&](int id) { return encoded.functions.at(id); });
    RC_ASSERT(answers(decoded) == answers(policy));
    RC_ASSERT(decoded.to_string() == policy.to_string());
    RC_ASSERT(unmatched_names_warning(decoded, {"a"}) == unmatched_names_warning(policy, {"a"}));
    RC_ASSERT(!encoded.functions.empty() || decoded == policy);
  }));
}

TEST(Encoding, RefusesCutText) {
  const std::string text = encode_policy(preset("minimal")).text;
  for (std::size_t size = 0; size < text.size(); ++size) {
    EXPECT_THROW((void)decode_policy(text.substr(0, size), {}), std::invalid_argument) << size;
  }
}

TEST(OpKind, ComesFromEitherFrameworksName) {
  for (const char* op : {"aten::addmm", "aten::mm.out", "aten.mm.default", "dot_general"})
    EXPECT_EQ(op_kind(op), OpKind::dot);
  EXPECT_EQ(op_kind("dot_general", true), OpKind::batched_dot);
  EXPECT_EQ(op_kind("aten::_scaled_dot_product_flash_attention_for_cpu"), OpKind::batched_dot);
  EXPECT_EQ(op_kind("aten::_scaled_dot_product_flash_attention_for_cpu_backward"), OpKind::other);
  EXPECT_EQ(op_kind("conv_general_dilated"), OpKind::convolution);
  EXPECT_EQ(op_kind("mine::mm"), OpKind::other);
}

}  // namespace
}  // namespace lowtide
