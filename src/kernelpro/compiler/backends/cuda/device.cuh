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

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const { return a + b; }
};

struct Product {
  template <class T>
  __device__ T operator()(T a, T b) const { return a * b; }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const { return maximum(a, b); }
};

struct Min {
  template <class T>
  __device__ T operator()(T a, T b) const { return minimum(a, b); }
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

// Combine what the THREADS neighbours along x hold of one row. Each of them gets the same bits.
template <int THREADS, int ROWS, class T, class Combine>
__device__ __forceinline__ T across_row(T x, Combine combine) {
  constexpr int WIDTH = THREADS < 32 ? THREADS : 32, WARPS = THREADS / WIDTH;
#pragma unroll
  for (int step = WIDTH / 2; step > 0; step /= 2) x = combine(x, from_lane<WIDTH>(x, threadIdx.x ^ step));
  if constexpr (WARPS > 1) {
    __shared__ T parts[ROWS][WARPS];
    if (threadIdx.x % 32 == 0) parts[threadIdx.y][threadIdx.x / 32] = x;
    __syncthreads();
    x = parts[threadIdx.y][threadIdx.x % WARPS];
    __syncthreads();  // the next reduction uses the same memory
#pragma unroll
    for (int step = WARPS / 2; step > 0; step /= 2) x = combine(x, from_lane<WIDTH>(x, threadIdx.x ^ step));
  }
  return from_lane<WIDTH>(x, 0);
}

// Combine what the THREADS neighbours along y hold of one row, where it is the rows that lie side by side in memory.
template <int THREADS, int ROWS, class T, class Combine>
__device__ __forceinline__ T across_strided_row(T x, Combine combine) {
  if constexpr (THREADS > 1) {
    __shared__ T parts[THREADS][ROWS];
    parts[threadIdx.y][threadIdx.x] = x;
    __syncthreads();
    x = parts[0][threadIdx.x];
    for (int other = 1; other < THREADS; ++other) x = combine(x, parts[other][threadIdx.x]);
    __syncthreads();  // the next reduction uses the same memory
  }
  return x;
}

// The running result up to this lane's `x`, among THREADS lanes of a warp.
template <int THREADS, class T, class Combine>
__device__ __forceinline__ T running(T x, Combine combine) {
#pragma unroll
  for (int step = 1; step < THREADS; step *= 2) {
    const T before = from_lane<THREADS>(x, threadIdx.x - step);
    if (threadIdx.x >= step) x = combine(x, before);
  }
  return x;
}
