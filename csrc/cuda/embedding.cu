// The gradient sorts the tokens by id, so that each row of a table has one writer. The sorted list is cut into
// chunks, and a run of equal ids into pieces at their borders: the work is then even, whether every id differs or one
// fills the batch.
#include <cmath>

#include "cuda/common.cuh"
#include "kernels/embedding.h"

namespace engine::kernels {
namespace {

using namespace cuda;

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kStrip = 32 * kPack;  // the columns of a warp
constexpr int kChunk = EmbeddingGradient::kChunk;
constexpr int kShare = 8;    // the keys of a chunk at which one warp looks for a piece's start
constexpr int kTile = 2048;  // the keys that one block sorts

// A key is an id above a token's number, so no two are equal. Ids outside the table share the last id.
constexpr uint32_t kOutside = ~0u;
__device__ uint32_t id_of(uint64_t key) { return key >> 32; }
__device__ uint32_t token_of(uint64_t key) { return uint32_t(key); }

template <class Function>
__device__ __forceinline__ void with_type(Type type, Function function) {
  if (type == Type::fp32) return function(Tag<float>{});
  type == Type::bf16 ? function(Tag<bf16>{}) : function(Tag<fp16>{});
}

// The eight columns that a thread takes in every row of a matrix, and its sums for them.
struct Columns {
  int64_t first, width;
  float sums[kPack] = {};

  template <class T>
  __device__ __forceinline__ Pack<T> load(const T* matrix, int64_t row) const {
    return load_pack(matrix + row * width, first, width, width % kPack == 0);
  }
  template <class T>
  __device__ __forceinline__ void add(const Pack<T>& pack) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) sums[i] += float(pack.at[i]);
  }
  // Adds rows `row_at(0)` to `row_at(count - 1)`, with several loads in flight.
  template <class T, class RowAt>
  __device__ __forceinline__ void add_rows(const T* matrix, int count, RowAt row_at) {
    constexpr int kInFlight = 8;
    int done = 0;
    for (; done + kInFlight <= count; done += kInFlight) {
      Pack<T> packs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) packs[i] = load(matrix, row_at(done + i));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) add(packs[i]);
    }
    for (; done < count; ++done) add(load(matrix, row_at(done)));
  }
  __device__ __forceinline__ void write(const Destination& to, int64_t row) {
    with_type(to.type, [&](auto tag) {
      using T = typename decltype(tag)::type;
      T* matrix = static_cast<T*>(to.data);
      if (to.accumulate) add(load(matrix, row));
      store_pack(matrix + row * width, first, width, width % kPack == 0, narrow<T>(sums));
    });
  }
};

__device__ Columns columns_of_thread(int64_t width) { return {(blockIdx.y * 32 + threadIdx.x % 32) * kPack, width}; }
__device__ int64_t index_of_warp() { return int64_t(blockIdx.x) * kWarps + threadIdx.x / 32; }

__global__ void __launch_bounds__(kThreads) embed(const __grid_constant__ Embedding args) {
  const int64_t token = index_of_warp();
  if (token >= args.tokens) return;
  Columns columns = columns_of_thread(args.columns);
#pragma unroll
  for (int k = 0; k < kMostTables; ++k) {
    if (k >= args.count) break;
    const int64_t id = args.lookups[k].ids[token];
    if (args.lookups[k].holds(id)) {
      with_type(args.tables[k].type, [&](auto tag) {
        columns.add(columns.load(static_cast<const typename decltype(tag)::type*>(args.tables[k].data), id));
      });
    } else {
      for (float& sum : columns.sums) sum = NAN;
    }
  }
  columns.write(args.output, token);
}

// A bitonic sort of each tile.
__global__ void __launch_bounds__(kTile / 2) sort_tiles(const __grid_constant__ EmbeddingGradient args) {
  __shared__ uint64_t tile[kTile];
  const Lookup& lookup = args.lookups[blockIdx.z];
  const int64_t first = int64_t(blockIdx.x) * kTile;
  const int size = min(args.tokens - first, int64_t(kTile));
  for (int i = threadIdx.x; i < kTile; i += blockDim.x) {
    const int64_t id = i < size ? lookup.ids[first + i] : -1;
    tile[i] = uint64_t(lookup.holds(id) ? id : kOutside) << 32 | (first + i);
  }
  __syncthreads();
  // Each merge starts by comparing mirrored places, so every exchange is ascending and the unused end stays last.
  for (int half = 1; half < size; half *= 2) {
    for (int distance = half; distance; distance /= 2) {
      const int low = 2 * threadIdx.x - (threadIdx.x & (distance - 1));
      const int high = distance == half ? low ^ (2 * half - 1) : low + distance;
      const uint64_t a = tile[low], b = tile[high];
      if (a > b) tile[low] = b, tile[high] = a;
      // A warp keeps to its own 64 keys while the distance is short.
      distance > 32 || (distance == 1 && half >= 32) ? __syncthreads() : __syncwarp();
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += blockDim.x) args.keys[blockIdx.z * args.tokens + first + i] = tile[i];
}

// A key's place in the whole list is the number of smaller keys in all tiles.
__global__ void __launch_bounds__(kThreads) merge_tiles(const uint64_t* tiles, uint64_t* sorted, int64_t tokens) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= tokens) return;
  tiles += blockIdx.z * tokens;
  const uint64_t key = tiles[index];
  int64_t place = 0;
#pragma unroll 4
  for (int64_t first = 0; first < tokens; first += kTile) {
    const int size = min(tokens - first, int64_t(kTile));
    int smaller = 0;
#pragma unroll
    for (int step = kTile; step; step /= 2) {
      if (smaller + step <= size && tiles[first + smaller + step - 1] < key) smaller += step;
    }
    place += smaller;
  }
  sorted[blockIdx.z * tokens + place] = key;
}

// A warp sums the pieces that start in its share of a chunk: a run's first piece into the table, a later one into the
// chunk's partial.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_pieces(const __grid_constant__ EmbeddingGradient args, const uint64_t* sorted) {
  const int64_t first = index_of_warp() * kShare, chunk = first / kChunk;
  if (first >= args.tokens) return;
  sorted += blockIdx.z * args.tokens;
  const int lane = threadIdx.x % 32;
  const int64_t index = chunk * kChunk + lane;
  const uint64_t key = index < args.tokens ? sorted[index] : ~0ull;
  const bool repeats = 0 < index && index < args.tokens && id_of(sorted[index - 1]) == id_of(key);
  const unsigned run_starts = __ballot_sync(kWholeWarp, !repeats), share = ((1u << kShare) - 1) << first % kChunk;

  for (unsigned starts = (run_starts | 1) & share; starts; starts &= starts - 1) {
    const int start = __ffs(starts) - 1;
    const uint32_t id = __shfl_sync(kWholeWarp, id_of(key), start);
    if (id == kOutside) return;
    Columns columns = columns_of_thread(args.columns);
    columns.add_rows(static_cast<const T*>(args.d_output.data), __popc(__ballot_sync(kWholeWarp, id_of(key) == id)),
                     [&](int i) { return __shfl_sync(kWholeWarp, token_of(key), start + i); });
    if (run_starts >> start & 1) {
      columns.write(args.d_tables[blockIdx.z], id);
    } else {
      columns.write({args.partials}, blockIdx.z * ceil_div(args.tokens, kChunk) + chunk);
    }
  }
}

// The block at the chunk of a run's second piece adds all its later pieces to the table.
__global__ void __launch_bounds__(kThreads)
    join_pieces(const __grid_constant__ EmbeddingGradient args, const uint64_t* sorted) {
  __shared__ Pack<float> of_warp[kWarps][32];
  sorted += blockIdx.z * args.tokens;
  const int64_t chunks = ceil_div(args.tokens, kChunk), chunk = blockIdx.x + 1, index = chunk * kChunk;
  const uint32_t id = id_of(sorted[index]);
  const bool second = id_of(sorted[index - 1]) == id && (chunk == 1 || id_of(sorted[index - kChunk - 1]) != id);
  if (id == kOutside || !second) return;

  int pieces = 0;
  for (int found = kThreads; found == kThreads; pieces += found) {
    const int64_t other = chunk + pieces + threadIdx.x;
    found = __syncthreads_count(other < chunks && id_of(sorted[other * kChunk]) == id);
  }
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Columns columns = columns_of_thread(args.columns);
  columns.add_rows(args.partials, (pieces - warp + kWarps - 1) / kWarps,
                   [&](int i) { return blockIdx.z * chunks + chunk + warp + i * kWarps; });
  of_warp[warp][lane] = narrow<float>(columns.sums);
  __syncthreads();
  if (warp > 0) return;
  for (int w = 1; w < kWarps; ++w) columns.add(of_warp[w][lane]);
  columns.write(args.d_tables[blockIdx.z], id);
}

}  // namespace

void Embedding::on_cuda(const Gpu& gpu) const {
  embed<<<dim3(ceil_div(tokens, kWarps), ceil_div(columns, kStrip)), kThreads, 0, gpu.stream>>>(*this);
  check_launch("embed");
}

void EmbeddingGradient::on_cuda(const Gpu& gpu) const {
  static_assert(kChunk == 32, "a warp reads a chunk's keys at one a lane");
  const int64_t strips = ceil_div(columns, kStrip), chunks = ceil_div(tokens, kChunk);
  uint64_t* sorted = keys;
  sort_tiles<<<dim3(ceil_div(tokens, kTile), 1, count), kTile / 2, 0, gpu.stream>>>(*this);
  if (tokens > kTile) {
    sorted += count * tokens;
    merge_tiles<<<dim3(ceil_div(tokens, kThreads), 1, count), kThreads, 0, gpu.stream>>>(keys, sorted, tokens);
  }
  dispatch_up_to_fp32(d_output.type, [&](auto tag) {
    const dim3 grid(ceil_div(tokens, kWarps * kShare), strips, count);
    sum_pieces<typename decltype(tag)::type><<<grid, kThreads, 0, gpu.stream>>>(*this, sorted);
  });
  if (chunks > 1) join_pieces<<<dim3(chunks - 1, strips, count), kThreads, 0, gpu.stream>>>(*this, sorted);
  check_launch("embedding gradient");
}

}  // namespace engine::kernels
