// N values that lie side by side, moved by loads and stores of up to 16 bytes.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  T values[N];
  __device__ T& operator[](int lane) { return values[lane]; }
  __device__ const T& operator[](int lane) const { return values[lane]; }
};

template <int N, class T>
__device__ __forceinline__ Pack<T, N> load(const T* address) {
  return *reinterpret_cast<const Pack<T, N>*>(address);
}

template <int N, class T>
__device__ __forceinline__ void store(T* address, const Pack<T, N>& values) {
  *reinterpret_cast<Pack<T, N>*>(address) = values;
}

#define INFINITE __int_as_float(0x7F800000)

#define NOT_A_NUMBER __int_as_float(0x7FC00000)

// As in PyTorch, a NaN wins.
template <class T>
__device__ __forceinline__ T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

// As in PyTorch, a NaN wins.
template <class T>
__device__ __forceinline__ T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

// An index that a guard discards may be anything, and must not reach other memory.
template <class Index>
__device__ __forceinline__ Index clamped(long long index, Index last) {
  return index < 0 ? 0 : index > last ? last : Index(index);
}

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
__device__ __forceinline__ double sigmoid(double x) { return 1.0 / (1.0 + exp(-x)); }

__device__ __forceinline__ float fast_exp(float x) { return __expf(x); }
__device__ __forceinline__ double fast_exp(double x) { return exp(x); }

__device__ __forceinline__ void accumulate(float* address, float x) { atomicAdd(address, x); }
__device__ __forceinline__ void accumulate(double* address, double x) { atomicAdd(address, x); }
__device__ __forceinline__ void accumulate(int* address, int x) { atomicAdd(address, x); }
__device__ __forceinline__ void accumulate(long long* address, long long x) {
  atomicAdd(reinterpret_cast<unsigned long long*>(address), static_cast<unsigned long long>(x));
}

// Integers in the order of the floats, with NaN above all.
__device__ __forceinline__ int ordered_bits(float x) {
  const int bits = __float_as_int(x);
  return x != x ? 0x7FC00000 : bits ^ (bits >> 31 & 0x7FFFFFFF);
}

__device__ __forceinline__ float from_ordered_bits(int bits) { return __int_as_float(bits ^ (bits >> 31 & 0x7FFFFFFF)); }

// Uniform in [0, 1): Philox 4x32-10 (Salmon and others, 2011).
__device__ __forceinline__ float uniform(unsigned long long seed, unsigned long long counter) {
  unsigned a = counter, b = counter >> 32, c = 0, d = 0, low_key = seed, high_key = seed >> 32;
#pragma unroll
  for (int turn = 0; turn < 10; ++turn, low_key += 0x9E3779B9u, high_key += 0xBB67AE85u) {
    const unsigned long long first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
    a = (second >> 32) ^ b ^ low_key, b = second;
    c = (first >> 32) ^ d ^ high_key, d = first;
  }
  return (a >> 8) * 0x1p-24f;
}

template <class T>
struct Sum {
  T total;
  __device__ void add(T x) { total += x; }
  __device__ void merge(Sum other) { add(other.total); }
};

template <class T>
struct Product {
  T product;
  __device__ void add(T x) { product *= x; }
  __device__ void merge(Product other) { add(other.product); }
};

template <class T>
struct Max {
  T largest;
  __device__ void add(T x) { largest = maximum(largest, x); }
  __device__ void merge(Max other) { add(other.largest); }
};

template <class T>
struct Min {
  T smallest;
  __device__ void add(T x) { smallest = minimum(smallest, x); }
  __device__ void merge(Min other) { add(other.smallest); }
};

// As in PyTorch, a NaN wins, and of equals the earlier.
template <class T>
struct ArgMax {
  T largest;
  int place;
  __device__ void add(T x, int at) {
    const bool is_tie = x == largest || (x != x && largest != largest);
    if (is_tie ? at < place : x > largest || x != x) largest = x, place = at;
  }
  __device__ void merge(ArgMax other) { add(other.largest, other.place); }
};

// As in PyTorch, a NaN wins, and of equals the earlier.
template <class T>
struct ArgMin {
  T smallest;
  int place;
  __device__ void add(T x, int at) {
    const bool is_tie = x == smallest || (x != x && smallest != smallest);
    if (is_tie ? at < place : x < smallest || x != x) smallest = x, place = at;
  }
  __device__ void merge(ArgMin other) { add(other.smallest, other.place); }
};

// The maximum and the sum of exp(x - maximum), in one pass.
template <class T>
struct Softmax {
  T peak, total;
  __device__ void add(T x) { merge({x, T(1)}); }
  __device__ void merge(Softmax other) {
    const bool is_higher = other.peak > peak;
    const T scale = fast_exp(is_higher ? peak - other.peak : other.peak - peak);
    // An infinite peak must spoil the sum, as exp(inf - inf) would.
    total = is_higher ? total * scale + other.total + (other.peak - other.peak) : total + other.total * scale;
    peak = is_higher ? other.peak : peak;
  }
};

// Welford's update and Chan's merge, which do not cancel as a sum of squares would.
template <class T>
struct Moments {
  T mean, spread, count;
  __device__ void add(T x) {
    const T delta = x - mean;
    count += 1;
    mean += delta * (1 / count);
    spread += delta * (x - mean);
  }
  __device__ void merge(Moments other) {
    const T delta = other.mean - mean, share = other.count > 0 ? other.count / (count + other.count) : 0;
    mean += delta * share;
    spread += other.spread + delta * (count * share) * delta;
    count += other.count;
  }
};

// A warp shuffle of any value, a word at a time.
template <int WIDTH, class T>
__device__ __forceinline__ T from_lane(T value, int lane) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (unsigned& word : words) word = __shfl_sync(~0u, word, lane, WIDTH);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Merge what the THREADS neighbours along x hold of one row. Each of them gets the same bits.
template <int THREADS, int ROWS, class Part>
__device__ __forceinline__ Part across_row(Part part) {
  constexpr int WIDTH = THREADS < 32 ? THREADS : 32, WARPS = THREADS / WIDTH;
#pragma unroll
  for (int step = WIDTH / 2; step > 0; step /= 2) part.merge(from_lane<WIDTH>(part, threadIdx.x ^ step));
  if constexpr (WARPS > 1) {
    __shared__ Part parts[ROWS][WARPS];
    if (threadIdx.x % 32 == 0) parts[threadIdx.y][threadIdx.x / 32] = part;
    __syncthreads();
    part = parts[threadIdx.y][threadIdx.x % WARPS];
    __syncthreads();  // the next reduction uses the same memory
#pragma unroll
    for (int step = WARPS / 2; step > 0; step /= 2) part.merge(from_lane<WIDTH>(part, threadIdx.x ^ step));
  }
  return from_lane<WIDTH>(part, 0);
}

// Merge what the THREADS neighbours along y hold of one row, where it is the rows that lie side by side in memory.
template <int THREADS, int ROWS, class Part>
__device__ __forceinline__ Part across_strided_row(Part part) {
  __shared__ Part parts[THREADS][ROWS];
  parts[threadIdx.y][threadIdx.x] = part;
  __syncthreads();
  part = parts[0][threadIdx.x];
  for (int other = 1; other < THREADS; ++other) part.merge(parts[other][threadIdx.x]);
  __syncthreads();  // the next reduction uses the same memory
  return part;
}

// The running result up to this lane's `x`, among THREADS lanes of a warp. `carried` holds that of earlier steps.
template <int THREADS, class T, class Part>
__device__ __forceinline__ Part running(Part& carried, T x) {
  Part part{x};
#pragma unroll
  for (int step = 1; step < THREADS; step *= 2) {
    const Part before = from_lane<THREADS>(part, threadIdx.x - step);
    if (threadIdx.x >= step) part.merge(before);
  }
  part.merge(carried);
  carried = THREADS > 1 ? from_lane<THREADS>(part, THREADS - 1) : part;
  return part;
}
