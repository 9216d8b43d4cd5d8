#include "lowtide/bytes.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>

namespace lowtide {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Bytes, ReadsEverySpelling) {
  for (const char* text : {"6GiB", "6 gib", " 6G\r\n", "6Gi", "6144 MiB", "6442450944", "6442450944 bytes", "6.0GiB"}) {
    EXPECT_EQ(parse_bytes(text), 6LL << 30) << text;
  }
  EXPECT_EQ(parse_bytes("6 GB"), 6'000'000'000);
  EXPECT_EQ(parse_bytes("1.5kb"), 1500);
  EXPECT_EQ(parse_bytes("2e9"), 2'000'000'000);
}

TEST(Bytes, RefusesWhatIsNoSize) {
  for (const char* text : {"6 gigs", "", "GiB", "-1GiB", "0", "1,5GiB", "0.5", "nan", "inf", "1e30", "80%", "6GiB x"}) {
    EXPECT_THAT([&] { return parse_bytes(text); },
                ThrowsMessage<std::invalid_argument>(AllOf(HasSubstr(text), HasSubstr("Write it like"))));
  }
}

TEST(Bytes, BudgetsReferToWhatIsAvailable) {
  EXPECT_EQ(parse_budget("80%", 1000), 800);
  EXPECT_EQ(parse_budget("12.5 %", 1000), 125);
  EXPECT_EQ(parse_budget("Auto", 1000), 950);
  EXPECT_EQ(parse_budget("2KiB", 1000), 2048);
  EXPECT_THROW(static_cast<void>(parse_budget("101%", 1000)), std::invalid_argument);
}

TEST(Bytes, WhatIsPrintedReadsBackToThreeDigits) {
  for (std::int64_t bytes = 1; bytes < (1LL << 50); bytes = bytes * 7 + 3) {
    EXPECT_NEAR(static_cast<double>(parse_bytes(format_bytes(bytes))) / static_cast<double>(bytes), 1, 0.005);
  }
}

}  // namespace
}  // namespace lowtide
