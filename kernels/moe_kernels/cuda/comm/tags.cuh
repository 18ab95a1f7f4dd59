// A tag says what an exchange is. Ranks whose tags differ are out of step.
#pragma once
#include "common/base.cuh"

// For a whole warp.
DEVICE bool any_tag_differs(const i64* tags, i64 stride, int ranks) {
  bool differs = false;
  for (int rank = lane_index(); rank < ranks; rank += 32) differs |= tags[rank * stride] != tags[0];
  return __any_sync(kAllLanes, differs);
}
