// The arguments of permute.cu and permute_many.cu.
#pragma once
#include "common/ids.cuh"
#include "common/progress.cuh"
#include "permute/scatter.cuh"

struct PermuteParams {
  Ids ids;
  Scatter scatter;
  int* slot_to_row;
  int* counts;
  u64* load;  // optional running total of the counts
  int* progress;
  int sorting_ctas;  // the first ones; the others quantise
};
