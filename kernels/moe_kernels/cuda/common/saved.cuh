// The gate and up values that the forward pass saves for the backward pass.
#pragma once
#include "common/base.cuh"

// Where a column lies in a block of them. In this order a lane of a tall tile
// holds whole runs of 16 bytes, and stores them with no exchange.
DEVICE int saved_place(int column) { return column / 64 * 64 + column / 2 % 4 * 16 + column / 8 % 8 * 2 + column % 2; }
