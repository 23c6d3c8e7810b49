// What generated CUDA sees when it is compiled for the CPU. It mirrors the device's half of the
// headers in backends/cuda, and includes nothing, so that a kernel compiles quickly.
#define OPREG_EMULATED
#define __global__ inline  // so that only the entry points in use are compiled
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct Index3 { unsigned x, y, z; };

extern "C" {
extern Index3 threadIdx, blockIdx, blockDim, gridDim;

// Each returns the address of `count` elements from `index` on, or ends the launch with a fault.
void* emulate_access(const void* base, long long index, int size, int count, int writes, int line);
long long emulate_local(long long index, long long length, int line);
void* emulate_shared(int number, int bytes, int offset);
void emulate_barrier(int line);
// Waits for the whole warp, and returns what each lane gave, 32 bytes apart.
const char* emulate_exchange(const void* mine, int bytes, int line);

enum Element { f16, bf16, s8, u8 };
unsigned shared_address(const void* p);
void emulate_copy(void* to, const void* from, int bytes, int line);
void emulate_commit(bool products);
void emulate_await(bool products, int pending);
void emulate_ldmatrix(unsigned* to, const void* row, bool transposed, int line);
void emulate_mma(void* c, const void* a, const void* b, int a_type, int b_type, int line);
// A's fragments are at `held`, or if that is null, its matrix is described by `a`.
void emulate_wgmma(void* c, int columns, const unsigned* held, unsigned long long a, int a_type,
                   bool a_transposed, unsigned long long b, int b_type, bool b_transposed, int line);
void publish_shared();
void begin_products();

float widen(unsigned short half);
unsigned short narrow(float value);

#define UNARY(name) float name##f(float); double name(double);
#define BINARY(name) float name##f(float, float); double name(double, double);
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(cbrt)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh)
UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(erf) UNARY(erfc) UNARY(floor) UNARY(ceil)
UNARY(trunc) UNARY(rint) UNARY(sqrt) UNARY(fabs)
BINARY(hypot) BINARY(pow) BINARY(atan2) BINARY(fmod) BINARY(copysign)
float fmaf(float, float, float);
double fma(double, double, double);
}

#define ADDRESS(p, i, count, writes) \
  ((decltype(+p))emulate_access(p, i, sizeof *p, count, writes, __LINE__))
#define READ(p, i) (*ADDRESS(p, i, 1, 0))
#define WRITE(p, i) (*ADDRESS(p, i, 1, 1))
#define READ_PACK(Type, p, i) (*(const Type*)ADDRESS(p, i, sizeof(Type) / sizeof *p, 0))
#define WRITE_PACK(Type, p, i) (*(Type*)ADDRESS(p, i, sizeof(Type) / sizeof *p, 1))
#define OWN(p, i) p[emulate_local(i, sizeof p / sizeof *p, __LINE__)]
#define SHARED_AT(Type, name, length, offset) \
  Type* name = (Type*)emulate_shared(__COUNTER__, sizeof(Type) * (length), offset)
#define SHARED(Type, name, length) SHARED_AT(Type, name, length, -1)
#define LOCAL(Type, name, length) Type name[length]; __builtin_memset(name, 0xFF, sizeof name)
#define __syncthreads() emulate_barrier(__LINE__)

#define START_COPY(count, to, i, from, j, wanted) emulate_copy(ADDRESS(to, i, count, 1), \
  wanted ? ADDRESS(from, j, count, 0) : nullptr, count * sizeof *to, __LINE__)
inline void commit_copies() { emulate_commit(false); }
inline void commit_products() { emulate_commit(true); }
template <int pending> void await_copies() { emulate_await(false, pending); }
template <int pending> void await_products() { emulate_await(true, pending); }
template <bool transposed, class T>
void load_matrices(unsigned* to, int at, const T* from, long long row, int line = __builtin_LINE()) {
  emulate_ldmatrix(to + at, emulate_access(from, row, sizeof(T), 16 / sizeof(T), 0, line), transposed, line);
}
#define MMA(a_type, b_type, c, i, a, j, b, k) \
  emulate_mma(&OWN(c, i + 3) - 3, &OWN(a, j + 3) - 3, &OWN(b, k + 1) - 1, a_type, b_type, __LINE__)
#define mma_f16_f16(...) MMA(f16, f16, __VA_ARGS__)
#define mma_bf16_bf16(...) MMA(bf16, bf16, __VA_ARGS__)
#define mma_s8_s8(...) MMA(s8, s8, __VA_ARGS__)
#define mma_s8_u8(...) MMA(s8, u8, __VA_ARGS__)
#define mma_u8_s8(...) MMA(u8, s8, __VA_ARGS__)
#define mma_u8_u8(...) MMA(u8, u8, __VA_ARGS__)
// Files of export format 1 call these two.
#define mma_float16(c, a, b) emulate_mma(c, a, b, f16, f16, __LINE__)
#define mma_bfloat16(c, a, b) emulate_mma(c, a, b, bf16, bf16, __LINE__)
#define pin(p, at)
inline void meet() { emulate_barrier(0); }

inline int emulate_lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}
template <class T> T emulate_shuffle(T value, int from, int line) {
  return *(const T*)(emulate_exchange(&value, sizeof value, line) + 32 * from);
}
#define shuffle_xor(value, mask) emulate_shuffle(value, emulate_lane() ^ (mask), __LINE__)
#define shuffle_from(value, lane) emulate_shuffle(value, (lane) & 31, __LINE__)

// As PTX's max.NaN and min.NaN: -0 is less than +0, and any NaN gives the canonical one.
inline float emulate_extreme(float a, float b, bool greatest) {
  if (a != a || b != b) return __builtin_nanf("0x3FFFFF");
  bool ascending = a == b ? __builtin_signbit(a) : a < b;
  return ascending == greatest ? b : a;
}
inline float greater(float a, float b) { return emulate_extreme(a, b, true); }
inline float lesser(float a, float b) { return emulate_extreme(a, b, false); }

// Threads only ever change over at a barrier or a shuffle, so these are atomic as they stand.
template <class T> T atomicAdd(T* p, T value) { T old = *p; *p = old + value; return old; }
inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float atomicAdd(float* p, float value) {
  float old = *p;
  *p = flushed(flushed(old) + flushed(value));
  return old;
}
template <class T> T atomicMax(T* p, T value) { T old = *p; if (value > old) *p = value; return old; }
template <class T> T atomicMin(T* p, T value) { T old = *p; if (value < old) *p = value; return old; }
template <class T> T atomicCAS(T* p, T expected, T value) {
  T old = *p;
  if (old == expected) *p = value;
  return old;
}

struct InOrder {
  template <class... A> InOrder(void (*entry)(A...), A... values) { entry(values...); }
};
template <class... A> void emulate_call(void (*entry)(A...), const long long* values) {
  InOrder{entry, (A)*values++...};
}
