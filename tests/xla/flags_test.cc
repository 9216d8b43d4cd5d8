#include "xla/flags.h"

#include <gmock/gmock.h>

#include "xla/precedence.h"

namespace lowtide::xla {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

const FlagCatalog& catalog() {
  static const FlagCatalog flags({{"xla_bool", {FlagType::boolean}},
                                  {"xla_gpu_small", {FlagType::int32}},
                                  {"xla_large", {FlagType::int64}},
                                  {"xla_ratio", {FlagType::real}},
                                  {"xla_text", {FlagType::text}},
                                  {"xla_dump_to", {FlagType::text}},
                                  {"xla_passes", {FlagType::text, true}},
                                  {"xla_modes", {FlagType::choice, true, {{"FAST", 1}, {"SMALL", 2}}}},
                                  {"xla_table", {FlagType::message, true}}});
  return flags;
}

FlagValue value_of(const std::string& text) { return parse_flags({text}, "cuda", catalog()).flags.begin()->second; }

auto refusal(const std::string& words) { return ThrowsMessage<std::invalid_argument>(HasSubstr(words)); }

TEST(Flags, TypeComesFromTheFlag) {
  EXPECT_EQ(value_of("--xla_ratio=2"), FlagValue(2.0));
  EXPECT_EQ(value_of("--xla_bool=1"), FlagValue(true));
  EXPECT_EQ(value_of("--xla_bool=False"), FlagValue(false));
  EXPECT_EQ(value_of("--xla_large=-4294967296"), FlagValue(std::int64_t{-4294967296}));
  EXPECT_EQ(value_of("--xla_text=true"), FlagValue("true"));
  EXPECT_EQ(value_of("--xla_text=a=b"), FlagValue("a=b"));
  EXPECT_EQ(value_of("--xla_modes=small,1"), FlagValue("SMALL,FAST"));
}

TEST(Flags, FloatThatXlaRefusesAsADoubleBecomesAString) { EXPECT_EQ(value_of("--xla_ratio=0"), FlagValue("0.0")); }

TEST(Flags, PastedFlagsReadLikeCleanOnes) {
  EXPECT_EQ(value_of("  --xla_gpu_small=+7\r\n"), FlagValue(std::int64_t{7}));
  EXPECT_EQ(value_of("--xla_passes=\"a, b,,a\""), FlagValue("a,b"));
}

TEST(Flags, BadFlagsAreRefusedWithTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"xla_bool=true", "two dashes"},
      {"--xla_bool", "no value"},
      {"--=1", "needs a name"},
      {"--xla_text=a --xla_bool=true", "several flags"},
      {"--xla_bool=2", "a bool"},
      {"--xla_bool=", "a bool"},
      {"--xla_gpu_small=2147483648", "an int32"},
      {"--xla_gpu_small=1.0", "an int32"},
      {"--xla_large=true", "an int64"},
      {"--xla_ratio=nan", "a finite float"},
      {"--xla_ratio=1e39", "a finite float"},
      {"--xla_modes=FAST,3", "one of FAST, SMALL"},
      {"--xla_table=a=b", "XLA_FLAGS"},
      {"--xla_ration=1", "nearest are \"xla_ratio\""},
      {"--xla_tpu_anything=1", "TPU flag"},
  };
  for (const auto& bad : cases) EXPECT_THAT([&] { value_of(bad.first); }, refusal(bad.second)) << bad.first;
}

TEST(Flags, RepeatsAreNeverLostSilently) {
  const CheckedFlags checked =
      parse_flags({"--xla_large=1", "--xla_passes=a", "--xla_large=2", "--xla_passes=b"}, "cpu", catalog());
  EXPECT_EQ(checked.flags, (Flags{{"xla_large", std::int64_t{2}}, {"xla_passes", "a,b"}}));
  EXPECT_THAT(checked.warnings, ElementsAre(HasSubstr("--xla_large=1 is replaced")));
}

TEST(Flags, WhatCannotBeCheckedIsKeptWithAWarning) {
  const CheckedFlags tpu = parse_flags({"--xla_tpu_vmem_kib=98304"}, "tpu", catalog());
  EXPECT_EQ(tpu.flags.at("xla_tpu_vmem_kib"), FlagValue(std::int64_t{98304}));
  EXPECT_THAT(tpu.warnings, ElementsAre(HasSubstr("unchecked")));
  EXPECT_THAT([] { return parse_flags({"--xla_gpu_smal=1"}, "tpu", catalog()); }, refusal("xla_gpu_small"));

  const CheckedFlags alone = parse_flags({"--xla_gpu_autotune_level=0", "--xla_other=x"}, "", FlagCatalog());
  EXPECT_THAT(alone.warnings, ElementsAre(HasSubstr("--xla_other is unchecked")));
}

TEST(FlagsToStore, PlatformsMatchInAnyCase) {
  const ExportFlags stored = flags_to_store(
      {{"CUDA", "cpu", "cuda"}, {{"Cuda", {"--xla_bool=true"}}, {"CPU", {"--xla_gpu_small=0"}}}}, catalog());
  EXPECT_THAT(stored.platforms, ElementsAre("cuda", "cpu"));
  EXPECT_EQ(stored.flags.at("cuda"), (Flags{{"xla_bool", true}}));
  EXPECT_EQ(stored.flags.at("cpu"), (Flags{{"xla_gpu_small", std::int64_t{0}}}));
  EXPECT_THAT(stored.warnings, ElementsAre(HasSubstr("no effect on cpu")));
}

TEST(FlagsToStore, TheFunctionsOwnFlagsCannotBeLost) {
  const auto store = [](const std::string& given, bool persist = true) {
    ExportRequest request{{"cpu"}, {}, {"--xla_passes=a", "--xla_bool=true"}, {}, persist};
    if (persist) request.platform_flags = {{"cpu", {given}}};
    return flags_to_store(request, catalog()).flags.at("cpu");
  };
  EXPECT_EQ(store("--xla_passes=b"), (Flags{{"xla_bool", true}, {"xla_passes", "a,b"}}));
  EXPECT_THAT([&] { store("--xla_bool=false"); }, refusal("contradicts"));
  EXPECT_THAT([&] { store("--xla_passes="); }, refusal("contradicts"));
  EXPECT_THAT([&] { store("", false); }, refusal("persist_xla_flags"));
}

TEST(EffectiveFlags, OverridesWinAndListsMerge) {
  const Flags stored = {{"xla_bool", true}, {"xla_passes", "b"}, {"xla_modes", "FAST"}};
  const CheckedFlags effective = effective_flags(stored, {"--xla_bool=false", "--xla_passes=c", "--xla_modes="},
                                                 {"--xla_passes=a", "--xla_large=5", "--unknown"}, "cpu", catalog());
  EXPECT_EQ(effective.flags, (Flags{{"xla_bool", false}, {"xla_passes", "a,b,c"}, {"xla_modes", ""}}));
  EXPECT_THAT(effective.warnings, IsEmpty());
}

TEST(EffectiveFlags, StoredPathsAndUnknownNamesAreLeftOutAloud) {
  const Flags stored = {{"xla_dump_to", "dump"}, {"xla_removed", true}};
  const CheckedFlags effective = effective_flags(stored, {}, {}, "cpu", catalog());
  EXPECT_THAT(effective.flags, IsEmpty());
  EXPECT_THAT(effective.warnings, ElementsAre(HasSubstr("names a path"), HasSubstr("xla_removed")));
  EXPECT_EQ(effective_flags(stored, {"--xla_dump_to=dump"}, {}, "cpu", catalog()).flags.size(), 1);
}

}  // namespace
}  // namespace lowtide::xla
