// The instructions on values in registers that C has no name for, and what the emulator does.
#ifndef OPREG_EMULATED
#define ON_FLOAT(Result, name, text, kind)          \
  __device__ __forceinline__ Result name(float x) { \
    Result y;                                       \
    asm(text : kind(y) : "f"(x));                   \
    return y;                                       \
  }
#define ON_PAIR(type, suffix)                                                      \
  __device__ __forceinline__ unsigned pair_of_##type(float low, float high) {      \
    unsigned y;                                                                    \
    asm("cvt.rn." suffix "x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low));    \
    return y;                                                                      \
  }
ON_FLOAT(float, rough_exp2, "ex2.approx.ftz.f32 %0, %1;", "=f")
ON_FLOAT(float, rough_inverse, "rcp.approx.ftz.f32 %0, %1;", "=f")
ON_FLOAT(float, rough_tanh, "tanh.approx.f32 %0, %1;", "=f")
ON_FLOAT(float, saturate, "cvt.sat.f32.f32 %0, %1;", "=f")
ON_PAIR(float16, "f16")
ON_PAIR(bfloat16, "bf16")
// Taken in this way and not by a shift, a half is picked by the instruction that uses it.
__device__ __forceinline__ unsigned short half_of(unsigned word, int position) {
  unsigned short low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  return position ? high : low;
}
#define byte_of(word, position) __byte_perm(word, 0, 0x4440 + (position))
#define four_bytes(a, b, c, d) __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410)
#else
inline float rough_exp2(float x) { return flushed(exp2f(x)); }
inline float rough_inverse(float x) { return flushed(1 / flushed(x)); }
inline float rough_tanh(float x) {  // with no more bits than the manual promises
  return bits_as<float>(bits_as<unsigned>(tanhf(x)) & ~0xFFFu);
}
inline float saturate(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }
inline unsigned nearest_bfloat16(float x) {
  unsigned bits;
  __builtin_memcpy(&bits, &x, 4);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
#define pair_of_float16(low, high) (narrow(low) | (unsigned)narrow(high) << 16)
#define pair_of_bfloat16(low, high) (nearest_bfloat16(low) | nearest_bfloat16(high) << 16)
#define half_of(word, position) (unsigned short)((word) >> 16 * (position))
#define byte_of(word, position) ((word) >> 8 * (position) & 255)
#define four_bytes(a, b, c, d) ((a) & 255 | ((b) & 255) << 8 | ((c) & 255) << 16 | (unsigned)(d) << 24)
#endif

// What one instruction moves. Elements narrower than a word travel as words.
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };
template <class P, class T> union Unaligned { P pack; T at[sizeof(P) / sizeof(T)]; };
template <class P, class T> __device__ Unaligned<P, T> unaligned(P pack, const T*) { return {pack}; }

#define EACH_OF(array) _Pragma("unroll") for (int k = 0; k < sizeof array / sizeof *array; k++)
#define FETCH(aligned, into, p, i)                              \
  if constexpr (aligned) into = READ_PACK(decltype(into), p, i); \
  else {                                                        \
    auto both = unaligned(into, p);                             \
    EACH_OF(both.at) both.at[k] = READ(p, i + k);               \
    into = both.pack;                                           \
  }
#define PUT(aligned, value, p, i)                                 \
  if constexpr (aligned) WRITE_PACK(decltype(value), p, i) = value; \
  else {                                                          \
    auto both = unaligned(value, p);                              \
    EACH_OF(both.at) WRITE(p, i + k) = both.at[k];                \
  }
