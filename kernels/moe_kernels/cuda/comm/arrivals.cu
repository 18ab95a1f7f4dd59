// What a rank does on either side of any transport: it addresses and packs its slots, permutes the tokens that arrive,
// and sums their rows.
#include "comm/piece_sum.cuh"
#include "comm/quantized_piece.cuh"
#include "comm/tags.cuh"
#include "common/ids.cuh"

constexpr int kThreads = 256, kWarps = kThreads / 32;

DEVICE int warp_number() { return blockIdx.x * kWarps + uniform(threadIdx.x / 32); }

struct AddressParams {
  Ids ids;
  View<const u8> weights[2];  // of the routed slots, and optionally of the shared ones; strides in bytes
  const int* table;           // a row for each expert, then for each shared one: its copies' number and addresses
  int* out;
  float* out_weights;
  int slots, table_width, first_copy;
  Type weights_types[2];
};

extern "C" __global__ void __launch_bounds__(kThreads) address_slots(const __grid_constant__ AddressParams p) {
  const int index = blockIdx.x * kThreads + threadIdx.x, token = index / p.slots, slot = index % p.slots;
  if (index * 32 < p.ids.limit * p.table_width) prefetch(p.table + index * 32);
  pdl_wait();
  if (token >= p.ids.tokens) return;
  int expert = -1;
  float weight = 1.f;
  if (slot < p.ids.slots) {
    const int at = token * p.ids.slots + slot;
    const i64 id = p.ids.are_64_bit ? p.ids.at<i64>(at) : p.ids.at<int>(at);
    weight = load_element(p.weights[0].at(0, token, slot), p.weights_types[0]);
    p.ids.report(id);
    expert = p.ids.checked(id);
  } else if (slot < p.ids.slots + p.ids.shared) {
    expert = p.ids.limit + slot - p.ids.slots;
    if (p.weights[1].data) weight = load_element(p.weights[1].at(0, token), p.weights_types[1]);
  }
  int address = -1;
  if (expert >= 0) {
    const int* row = p.table + i64(expert) * p.table_width;
    const int copies = row[0], first = row[1];
    address = copies == 1 ? first : row[1 + (token + p.first_copy) % copies];
  }
  p.out[index] = address, p.out_weights[index] = expert < 0 ? 0.f : weight;
}

// Strides of bytes are in bytes.
struct PackParams {
  View<const u8> x;
  View<u8> out, out_addresses;
  View<float> out_scales, out_weights;
  const int* addresses;
  const float* weights;
  const int* slot_to_row;
  int tokens, columns, slots, copies, pieces, address_bytes;
  Type x_type;
};

extern "C" __global__ void __launch_bounds__(kThreads, 4) pack_messages(const __grid_constant__ PackParams p) {
  const int unit = warp_number(), token = unit / p.pieces, piece = unit % p.pieces, lane = lane_index();
  pdl_wait();
  if (token >= p.tokens) return;
  const int* slot_to_row = p.slot_to_row + i64(token) * p.copies;
  const int own = lane < p.copies ? slot_to_row[lane] : -1;
  const QuantizedPiece values(p.x, p.x_type, token, piece, p.columns);
  for_each_row(slot_to_row, p.copies, own, [&](int, int row) { values.write(p.out.at(0, row), p.out_scales.at(0, row)); });
  for (int first = 0; first < p.slots && piece == 0; first += 32) {
    const int slot = min(first + lane, p.slots - 1), address = p.addresses[token * p.slots + slot];
    const float weight = p.weights[token * p.slots + slot];
    for_each_row(slot_to_row, p.copies, own, [&](int, int row) {
      u8* at = p.out_addresses.at(0, row, slot);
      if (p.address_bytes == 2) *reinterpret_cast<short*>(at) = address; else *reinterpret_cast<int*>(at) = address;
      *p.out_weights.at(0, row, slot) = weight;
    });
  }
}

// FP8 rows start on 16 bytes and are padded to 16 bytes.
struct PlaceParams {
  View<const u8> x;
  View<const float> x_scales, weights;
  View<u8> out;  // null: the tokens stay where they are
  View<float> out_scales;
  const int* places;     // optional: each token's row of x, or -1
  const int* slot_to_row;  // optional
  float* row_weights;
  int* row_to_token;  // optional. With it, as without slot_to_row, token n goes to row n.
  int tokens, columns, slots, pieces;
};

// A warp takes 2048 values of one token, and their 16 scales.
extern "C" __global__ void __launch_bounds__(kThreads) place_rows(const __grid_constant__ PlaceParams p) {
  constexpr int kVectors = 4;
  const int unit = warp_number(), token = unit / p.pieces, piece = unit % p.pieces, lane = lane_index();
  const int column = piece * 2048 + lane * 16, block = piece * 16 + lane;
  pdl_wait();
  if (token >= p.tokens) return;
  const int* slot_to_row = p.slot_to_row + i64(token) * p.slots;
  const int place = p.places ? p.places[token] : token, own = lane < p.slots ? slot_to_row[lane] : -1;
  if (place < 0) return;

  if (p.out.data) {
    const bool has_scale = lane < 16 && block * kScaleGroup < p.columns;
    const float scale = has_scale ? *p.x_scales.at(0, place, block) : 0.f;
    uint4 values[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      if (column + 512 * i < p.columns) values[i] = __ldcs(reinterpret_cast<const uint4*>(p.x.at(0, place) + column) + 32 * i);
    auto write = [&](int, int row) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        if (column + 512 * i < p.columns) reinterpret_cast<uint4*>(p.out.at(0, row) + column)[32 * i] = values[i];
      if (has_scale) *p.out_scales.at(0, row, block) = scale;
    };
    if (!p.slot_to_row || p.row_to_token) write(0, token); else for_each_row(slot_to_row, p.slots, own, write);
  }
  for (int slot = lane; slot < p.slots && piece == 0; slot += 32) {
    const int row = slot < 32 ? own : slot_to_row[slot];
    if (row < 0) continue;
    p.row_weights[row] = *p.weights.at(0, token, slot);
    if (p.row_to_token) p.row_to_token[row] = p.out.data ? token : place;
  }
}

// Strides are in bytes.
struct SumParams {
  View<const u8> y;
  View<u8> out;
  const int* slot_to_row;
  const i64* tags;         // one from each of `ranks`, which may be 0
  volatile i64* mismatch;  // on the host
  i64 tag_stride, stamp;   // the stride is in tags
  int tokens, columns, slots, pieces, ranks;
};

// Whether the ranks' tags differ. The first time, the warp that `records` copies them to the host.
DEVICE bool tags_differ(const SumParams& p, bool records) {
  if (!any_tag_differs(p.tags, p.tag_stride, p.ranks)) return false;
  if (records && __all_sync(kAllLanes, *p.mismatch == 0))
    for (int rank = lane_index(); rank < p.ranks; rank += 32) {
      const i64 tag = p.tags[rank * p.tag_stride];
      p.mismatch[rank] = tag ? tag : -1;
    }
  return true;
}

extern "C" __global__ void __launch_bounds__(kThreads, 4) sum_rows(const __grid_constant__ SumParams p) {
  const int unit = warp_number(), token = unit / p.pieces;
  pdl_wait();
  const bool is_mismatch = p.ranks && tags_differ(p, unit == 0);
  if (token >= p.tokens) return;
  if (p.stamp && unit % p.pieces == 0 && lane_index() == 0)
    *reinterpret_cast<i64*>(p.out.at(0, token) + ceil_div(p.columns, 8) * 16) = p.stamp;
  const int* slot_to_row = p.slot_to_row + i64(token) * p.slots;
  PieceSum piece(unit % p.pieces, p.columns);
  if (is_mismatch) piece.fill_with_nan();
  for_each_row(slot_to_row, p.slots, lane_index() < p.slots ? slot_to_row[lane_index()] : -1,
               [&](int, int row) { piece.add(p.y.at(0, row)); });
  piece.move_to(p.out.at(0, token));
}
