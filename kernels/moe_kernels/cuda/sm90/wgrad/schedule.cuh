// Turns the group sizes, read on the device, into this CTA's tiles. One warp runs it.
//
// Each group gets tensor maps of its own, made here. They end where the group ends, so TMA supplies
// zeros for the rest of its last block, whatever the padding holds. Operands that come by K blocks need none.
#pragma once
#include "sm90/wgrad/params.cuh"

// Writes `pattern` to global memory with another address and row length, and with `pitch` unless that is 0.
DEVICE void derive_map(TensorMap* to, TensorMap& draft, const TensorMap& pattern, const u8* values, int size, i64 pitch) {
  reinterpret_cast<u32*>(&draft)[lane_index()] = reinterpret_cast<const u32*>(&pattern)[lane_index()];
  __syncwarp();
  const u32 at = address_of(&draft);
  if (lane_index() == 0) {
    asm volatile("tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;" ::"r"(at), "l"(values) : "memory");
    asm volatile("tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], 0, %1;" ::"r"(at), "r"(size) : "memory");
    if (pitch)
      asm volatile("tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%0], 0, %1;" ::"r"(at), "l"(pitch) : "memory");
  }
  __syncwarp();
  asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
               ::"l"(to), "r"(at) : "memory");
  __syncwarp();
}

DEVICE void acquire_map(const TensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&map) : "memory");
}

DEVICE void schedule_tiles(const WgradParams& p) {
  constexpr int kBand = 8;  // row tiles walked together, so that tiles in flight share operands in L2
  const int row_tiles = ceil_div(p.rows[0], kTileRows), column_pairs = ceil_div(p.rows[1], 2 * p.width);
  TileQueue queue;
  cluster_wait();
  int unit = blockIdx.x / 2;  // the next one, counted from the group's first
  int first_block = 0, sizes = 0;
  u32 maps_made = 0;
  i64 start = 0;
  for (int group = 0; group < p.groups; ++group) {
    if (group % 32 == 0) sizes = group + lane_index() >= p.groups ? 0 : p.sizes ? p.sizes[group + lane_index()] : p.depth;
    // Sizes are cut to the tensors, so that wrong ones never reach other memory.
    const i64 capacity = min(p.depth - start, i64(p.k_blocks - first_block) * Operand::kBlockK);
    const int size = max(min(i64(__shfl_sync(kAllLanes, sizes, group % 32)), capacity), 0ll);
    const int k_blocks = (u32(size) + Operand::kBlockK - 1) / Operand::kBlockK;
    const i64 pitch = p.flat ? (size + 15ll) / 16 * 16 : i64(k_blocks) * Operand::kBlockK;
    const int units = size == 0 && p.adds ? 0 : row_tiles * column_pairs;
    const TensorMap* maps = p.maps;
    if (p.sizes && !p.by_blocks && size > 0 && unit < units) {
      queue.await_empty();  // so fewer than kQueuedTiles tiles, and as many sets of maps, are still in use
      TensorMap* made = p.group_maps + (blockIdx.x * kQueuedTiles + maps_made++ % kQueuedTiles) * 2;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        derive_map(made + i, shared().drafts[i], p.maps[i], p.values[i] + start * (p.flat ? p.rows[i] : 1), size, p.flat ? pitch : 0);
      maps = made;
    }
    for (; unit < units; unit += gridDim.x / 2) {
      const int first = unit / (kBand * column_pairs) * kBand, rest = unit - first * column_pairs;
      const int height = min(kBand, row_tiles - first);
      const int column_tile = rest / height * 2 + blockIdx.x % 2;
      queue.push(Tile{k_blocks, first_block, group, (first + rest % height) * kTileRows, column_tile * p.width, maps});
    }
    unit -= units, start += pitch, first_block += k_blocks;
  }
  queue.push(Tile{-1});
}
