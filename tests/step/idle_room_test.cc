#include "step/idle_room.h"

#include <gtest/gtest.h>

namespace lowtide::step {
namespace {

constexpr std::int64_t mebibyte = 1 << 20;
constexpr std::int64_t ample = 4096 * mebibyte;

void pass_quiet_gaps(IdleRoom& room, int count) {
  for (int gap = 0; gap < count; ++gap) room.observe({});
}

TEST(IdleRoom, ShrinksOnlyAfterSeveralQuietGaps) {
  IdleRoom room;
  pass_quiet_gaps(room, 2);
  EXPECT_EQ(room.wanted(ample), IdleRoom::most_bytes);
  pass_quiet_gaps(room, 1);
  EXPECT_EQ(room.wanted(ample), IdleRoom::least_bytes);
  EXPECT_EQ(room.wanted(20 * mebibyte), 5 * mebibyte);
}

TEST(IdleRoom, AQuietGapBeforeTheUpdateDoesNotHideABusyOneAfterIt) {
  IdleRoom room;
  for (int step = 0; step < 10; ++step) {
    room.observe({.possible_bytes = 40 * mebibyte});
    pass_quiet_gaps(room, 1);
    EXPECT_GE(room.wanted(ample), 40 * mebibyte);
  }
}

TEST(IdleRoom, RemembersWhatARareGapHasTaken) {
  IdleRoom room;
  room.observe({.seen_bytes = 20 * mebibyte, .possible_bytes = ample});
  pass_quiet_gaps(room, 1000);
  EXPECT_EQ(room.wanted(ample), 40 * mebibyte);
}

}  // namespace
}  // namespace lowtide::step
