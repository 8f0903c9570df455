// A persistent, warp-specialised Hopper GEMM: for each batch, epilogue(A[m, k] @ B[n, k]^T).
//
// Warpgroup 0 fills a ring of STAGES tiles in shared memory by TMA. Each other warpgroup multiplies 64 rows of the
// tile by WGMMA, then hands its sums to the epilogue, while the ring is already filling for the next tile.
// TMA reads zeros past the matrices' edges, so sizes need not be multiples of the tile.
#include <cute/tensor.hpp>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

struct alignas(64) TensorMap { unsigned char opaque[128]; };
struct GemmSizes { int m, n, k, batches, a_batches, b_batches; };  // an operand with one batch serves them all

// The steps along k that one batch takes, and the batch of each operand's tensor map that they read.
struct Depth { int first, stop, a_batch, b_batch; };

struct Batches {
  __device__ Depth operator()(int batch, const GemmSizes& sizes) const {
    return {0, sizes.k, batch % sizes.a_batches, batch % sizes.b_batches};
  }
};

// Each batch is a group of the operands' k, up to ends[batch]. In their tensor maps, batch z is the operand from k = z
// on. A group's last step ends with the group, so its first starts at a negative k, where TMA reads zeros.
struct Groups {
  const int* ends;
  __device__ Depth operator()(int group, const GemmSizes& sizes) const {
    const int start = group ? ::min(::max(ends[group - 1], 0), sizes.k) : 0;
    const int count = ::max(::min(ends[group], sizes.k) - start, 0);
    return {count - ::max((count + 63) / 64, 1) * 64, count, start, start};
  }
};

// One operand's ring: ROWS x 64 a stage, with the 128-byte swizzle. K_MAJOR: it lies along k in global memory.
template <class Element, int ROWS, int STAGES, bool K_MAJOR>
struct Ring {
  using Shape = cute::Shape<cute::Int<ROWS>, cute::_64, cute::Int<STAGES>>;
  using Atom = cute::conditional_t<K_MAJOR, cute::GMMA::Layout_K_SW128_Atom<Element>,
                                   cute::GMMA::Layout_MN_SW128_Atom<Element>>;
  using Order = cute::conditional_t<K_MAJOR, cute::Step<cute::_1, cute::_2, cute::_3>,
                                    cute::Step<cute::_2, cute::_1, cute::_3>>;
  using Layout = decltype(cute::tile_to_shape(Atom{}, Shape{}, Order{}));
  static constexpr auto MAJOR = K_MAJOR ? cute::GMMA::Major::K : cute::GMMA::Major::MN;
  static constexpr int STAGE = ROWS * 64;

  // Before the swizzle, WGMMA must look for each element where `fetch` puts it: one box, or one for each 64 rows.
  static constexpr int place(int row, int k, int stage) { return Layout{}.layout_b()(row, k, stage); }
  static_assert(place(ROWS - 3, 41, STAGES - 1) ==
                (STAGES - 1) * STAGE + (K_MAJOR ? (ROWS - 3) * 64 + 41 : (ROWS - 64) * 64 + 41 * 64 + 61));

  alignas(1024) Element data[STAGES * STAGE];

  __device__ auto tensor() { return cute::make_tensor(cute::make_smem_ptr(data), Layout{}); }

  __device__ void fetch(const TensorMap& map, uint64_t* full, int stage, int row, int k, int batch) {
    constexpr auto HINT = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    if constexpr (K_MAJOR) {
      cute::SM90_TMA_LOAD_3D::copy(&map, full, HINT, data + stage * STAGE, k, row, batch);
    } else {
#pragma unroll
      for (int box = 0; box < ROWS; box += 64)
        cute::SM90_TMA_LOAD_3D::copy(&map, full, HINT, data + stage * STAGE + box * 64, row + box, k, batch);
    }
  }
};

// Where a role is in the ring. The phase flips with each lap, and carries on from one tile to the next.
template <int STAGES>
struct Cursor {
  int stage = 0, phase = 0;
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

template <class Element, int TILE_M, int TILE_N, int STAGES, bool A_K_MAJOR, bool B_K_MAJOR>
struct Gemm {
  static_assert(sizeof(Element) == 2 && (TILE_M == 64 || TILE_M == 128) && STAGES >= 2);
  static_assert(TILE_N == 64 || TILE_N == 128 || TILE_N == 256);
  static constexpr int TILE_K = 64, CONSUMERS = TILE_M / 64;
  static constexpr int GROUP = 16;  // rows of tiles that are taken together, so that a wave shares its operands in L2
  using A = Ring<Element, TILE_M, STAGES, A_K_MAJOR>;
  using B = Ring<Element, TILE_N, STAGES, B_K_MAJOR>;
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  using Instruction = decltype(cute::GMMA::ss_op_selector<
      Element, Element, float, cute::Shape<cute::_64, cute::Int<TILE_N>, cute::_64>, A::MAJOR, B::MAJOR>());

  struct Shared {
    A a;
    B b;
    float sums[4 * CONSUMERS][16][32 + 8];  // for each warp; the padding spreads its writes over all banks
    uint64_t full[STAGES], empty[STAGES];
  };
  struct Tile { int batch, row, col; };

  static __device__ int tile_count(const GemmSizes& sizes) {
    return sizes.batches * cute::ceil_div(sizes.m, TILE_M) * cute::ceil_div(sizes.n, TILE_N);
  }

  static __device__ Tile tile_at(int number, const GemmSizes& sizes) {
    const int down = cute::ceil_div(sizes.m, TILE_M), across = cute::ceil_div(sizes.n, TILE_N);
    const int in_batch = number % (down * across), in_group = in_batch % (GROUP * across);
    const int first = in_batch / (GROUP * across) * GROUP, height = ::min(GROUP, down - first);
    return {number / (down * across), (first + in_group % height) * TILE_M, in_group / height * TILE_N};
  }

  // Launch with 128 * (1 + CONSUMERS) threads, __launch_bounds__(threads, 1), and sizeof(Shared) + 1024 bytes.
  // epilogue(batch, row, col, sums) gets the eight sums from `col` on. `row` and `col` are inside the result, and
  // `col` is a multiple of 8; if n is not, the last sums of a row are past its end.
  template <int SHARED_BYTES, class Epilogue, class Depths = Batches>
  static __device__ __forceinline__ void run(const TensorMap& a, const TensorMap& b, const GemmSizes& sizes,
                                             Epilogue epilogue, Depths depths = {}) {
    static_assert(SHARED_BYTES >= sizeof(Shared) + 1024);
    extern __shared__ unsigned char dynamic[];
    // The swizzle is a function of the address, so tiles must start at a multiple of its period.
    Shared& shared = *reinterpret_cast<Shared*>(dynamic + (-cute::cast_smem_ptr_to_uint(dynamic) & 1023u));
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < STAGES; ++stage) {
        Barrier::init(&shared.full[stage], 1);               // the producer, and the bytes that it announces
        Barrier::init(&shared.empty[stage], 4 * CONSUMERS);  // one lane of each consumer warp
      }
      cutlass::arch::fence_barrier_init();
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
    const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);  // so that the compiler knows it to be uniform
    // 384 threads start with 168 registers each: 128 * 40 + 256 * 232 is the same number.
    if (warpgroup == 0) {
      if constexpr (TILE_M * TILE_N == 128 * 256) cutlass::arch::warpgroup_reg_dealloc<40>();
      if (threadIdx.x == 0) produce(shared, a, b, sizes, depths);
    } else {
      if constexpr (TILE_M * TILE_N == 128 * 256) cutlass::arch::warpgroup_reg_alloc<232>();
      consume(shared, warpgroup - 1, sizes, epilogue, depths);
    }
  }

  template <class Depths>
  static __device__ __forceinline__ void produce(Shared& shared, const TensorMap& a, const TensorMap& b,
                                                 const GemmSizes& sizes, Depths depths) {
    Cursor<STAGES> at;
    for (int number = blockIdx.x; number < tile_count(sizes); number += gridDim.x) {
      const Tile tile = tile_at(number, sizes);
      const Depth depth = depths(tile.batch, sizes);
      for (int k = depth.first; k < depth.stop; k += TILE_K, at.advance()) {
        // A new barrier counts the phase before its first as complete, so the first lap does not wait.
        Barrier::wait(&shared.empty[at.stage], at.phase ^ 1);
        Barrier::arrive_and_expect_tx(&shared.full[at.stage], (A::STAGE + B::STAGE) * sizeof(Element));
        shared.a.fetch(a, &shared.full[at.stage], at.stage, tile.row, k, depth.a_batch);
        shared.b.fetch(b, &shared.full[at.stage], at.stage, tile.col, k, depth.b_batch);
      }
    }
  }

  template <class Epilogue, class Depths>
  static __device__ __forceinline__ void consume(Shared& shared, int consumer, const GemmSizes& sizes,
                                                 Epilogue& epilogue, Depths depths) {
    using cute::_;
    auto mma = cute::make_tiled_mma(Instruction{}, cute::Layout<cute::Shape<cute::Int<CONSUMERS>, cute::_1, cute::_1>>{});
    auto slice = mma.get_slice(128 * consumer);  // a warpgroup's threads share their descriptors
    auto a = slice.make_fragment_A(slice.partition_A(shared.a.tensor()));  // (descriptor, m, k, stage)
    auto b = slice.make_fragment_B(slice.partition_B(shared.b.tensor()));
    auto sums = cute::partition_fragment_C(mma, cute::Shape<cute::Int<TILE_M>, cute::Int<TILE_N>>{});
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 - 4;
    Cursor<STAGES> at;
    for (int number = blockIdx.x; number < tile_count(sizes); number += gridDim.x) {
      const Depth depth = depths(tile_at(number, sizes).batch, sizes);
      mma.accumulate_ = cute::GMMA::ScaleOut::Zero;
      int previous = 0;
      cute::warpgroup_fence_operand(sums);
#pragma unroll 1
      for (int k = depth.first; k < depth.stop; k += TILE_K, at.advance()) {
        Barrier::wait(&shared.full[at.stage], at.phase);
        cute::warpgroup_arrive();
#pragma unroll
        for (int step = 0; step < TILE_K / 16; ++step) {
          cute::gemm(mma, a(_, _, step, at.stage), b(_, _, step, at.stage), sums);
          mma.accumulate_ = cute::GMMA::ScaleOut::One;
        }
        cute::warpgroup_commit_batch();
        // This stage's products stay in flight. Those of the stage before are done, so that one can be refilled.
        cute::warpgroup_wait<1>();
        if (k > depth.first && lane == 0) Barrier::arrive(&shared.empty[previous]);
        previous = at.stage;
      }
      cute::warpgroup_wait<0>();
      cute::warpgroup_fence_operand(sums);
      if (lane == 0) Barrier::arrive(&shared.empty[previous]);
      finish(shared.sums[warp], sums, tile_at(number, sizes), 16 * warp, sizes, epilogue);
    }
  }

  // A warp holds 16 rows, each lane two columns of every eight. Passing them through shared memory, 32 columns at a
  // time, gives each lane eight that lie side by side, for 16-byte loads and stores.
  template <class Sums, class Epilogue>
  static __device__ __forceinline__ void finish(float (&staged)[16][32 + 8], Sums& sums, Tile tile, int first_row,
                                                const GemmSizes& sizes, Epilogue& epilogue) {
    constexpr typename cute::MMA_Traits<Instruction>::CLayout HELD;  // (thread, value) -> row + 64 * column
    static_assert(HELD(32 * 3 + 4 * 5 + 2, 4 * 7 + 2 + 1) == (16 * 3 + 5 + 8) + 64 * (8 * 7 + 2 * 2 + 1));
    const int down = threadIdx.x % 32 / 4, across = threadIdx.x % 4;
#pragma unroll
    for (int chunk = 0; chunk < TILE_N / 32; ++chunk) {
      __syncwarp();
#pragma unroll
      for (int pair = 0; pair < 8; ++pair)
        *reinterpret_cast<float2*>(&staged[down + pair % 2 * 8][pair / 2 * 8 + 2 * across]) =
            make_float2(sums(16 * chunk + 2 * pair), sums(16 * chunk + 2 * pair + 1));
      __syncwarp();
#pragma unroll
      for (int lower = 0; lower < 16; lower += 8) {
        const float4* from = reinterpret_cast<const float4*>(&staged[down + lower][8 * across]);
        const float eight[8] = {from[0].x, from[0].y, from[0].z, from[0].w, from[1].x, from[1].y, from[1].z, from[1].w};
        const int row = tile.row + first_row + down + lower, col = tile.col + 32 * chunk + 8 * across;
        if (row < sizes.m && col < sizes.n) epilogue(tile.batch, row, col, eight);
      }
    }
    __syncwarp();
  }
};
