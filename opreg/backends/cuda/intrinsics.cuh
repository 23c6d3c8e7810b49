// What `Intrinsic` statements call. A place in memory is an array and an index in it.
// The emulator has a model of each, in runtime/cuda/emulator_intrinsics.cpp.
#define DEVICE __device__ __forceinline__
#ifndef OPREG_EMULATED
DEVICE unsigned shared_address(const void* p) { return __cvta_generic_to_shared(p); }

// Starts to copy `bytes` to shared memory, or zeros if `wanted` is false.
template <int bytes> DEVICE void start_copy(void* to, const void* from, bool wanted) {
  if constexpr (bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(wanted ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(shared_address(to)), "l"(from), "n"(bytes), "r"(wanted ? bytes : 0) : "memory");
}
#define START_COPY(count, to, i, from, j, wanted) \
  start_copy<count * sizeof *to>(to + i, from + j, wanted)
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending> DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");
}

// Four matrices of 8 rows of 16 bytes. Each lane names one row, and gets a word of each matrix.
template <bool transposed, class T, class I>
DEVICE void load_matrices(unsigned* to, int at, const T* from, I row) {
#define LDMATRIX(how)                                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[at]), "=r"(to[at + 1]), "=r"(to[at + 2]), "=r"(to[at + 3])      \
               : "r"(shared_address(from + row)) : "memory")
  if constexpr (transposed) LDMATRIX(".trans"); else LDMATRIX("");
}

#define MMA(shape, types, kind, c, i, a, j, b, k)                                          \
  asm("mma.sync.aligned." shape ".row.col." types                                          \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
      : kind(c[i]), kind(c[i + 1]), kind(c[i + 2]), kind(c[i + 3])                         \
      : "r"(a[j]), "r"(a[j + 1]), "r"(a[j + 2]), "r"(a[j + 3]), "r"(b[k]), "r"(b[k + 1]))
#define mma_f16_f16(...) MMA("m16n8k16", "f32.f16.f16.f32", "+f", __VA_ARGS__)
#define mma_bf16_bf16(...) MMA("m16n8k16", "f32.bf16.bf16.f32", "+f", __VA_ARGS__)
#define mma_s8_s8(...) MMA("m16n8k32", "s32.s8.s8.s32", "+r", __VA_ARGS__)
#define mma_s8_u8(...) MMA("m16n8k32", "s32.s8.u8.s32", "+r", __VA_ARGS__)
#define mma_u8_s8(...) MMA("m16n8k32", "s32.u8.s8.s32", "+r", __VA_ARGS__)
#define mma_u8_u8(...) MMA("m16n8k32", "s32.u8.u8.s32", "+r", __VA_ARGS__)

// A warpgroup's products run on after they are issued, and read shared memory by another path.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory");
}
// A barrier for the block, which its warps may reach at different places.
DEVICE void meet() { asm volatile("barrier.sync 0;" ::: "memory"); }
// Keeps the compiler from moving a register's uses across those steps.
DEVICE void pin(float* p, int at) { asm volatile("" : "+f"(p[at]) :: "memory"); }
template <class T> DEVICE void pin(T* p, int at) { asm volatile("" : "+r"(p[at]) :: "memory"); }
#endif

// A copy needs aligned memory, so the general entry point moves each element itself.
#define copy_async(to, i, from, j, count, wanted)                                     \
  if (aligned || count == 1) START_COPY(count, to, i, from, j, wanted);               \
  else _Pragma("unroll 1") for (int k = 0; k < count; k++)                            \
    WRITE(to, i + k) = wanted ? READ(from, j + k) : 0

// Describes a matrix to `wgmma`: its start, the bytes between its panels, and a panel's width.
template <int panel_bytes, int width> DEVICE unsigned long long describe(const void* start) {
  unsigned long long swizzle = width == 128 ? 1 : width == 64 ? 2 : 3, rows = 8 * width;
  return swizzle << 62 | rows >> 4 << 32 | (shared_address(start) >> 4) + (panel_bytes >> 4 << 16);
}
