// Every access goes through a macro, which the emulator replaces by one that checks it.
#ifndef OPREG_EMULATED
#define READ(p, i) p[i]
#define WRITE(p, i) p[i]
#define READ_PACK(Type, p, i) (*(const Type*)(p + (i)))
#define WRITE_PACK(Type, p, i) (*(Type*)(p + (i)))
#define OWN(p, i) p[i]
#define SHARED(Type, name, length) __shared__ __align__(16) Type name[length]
extern __shared__ __align__(1024) char dynamic_shared[];
#define SHARED_AT(Type, name, length, offset) Type* const name = (Type*)(dynamic_shared + offset)
#define LOCAL(Type, name, length) Type name[length]
#define shuffle_xor(value, mask) __shfl_xor_sync(~0u, value, mask)
#define shuffle_from(value, lane) __shfl_sync(~0u, value, lane)

__device__ __forceinline__ float widen(unsigned short half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}
__device__ __forceinline__ unsigned short narrow(float value) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}
#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ float greater(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ __forceinline__ float lesser(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif
#endif

// A NaN wins, as in NumPy.
template <class T> __device__ __forceinline__ T greater(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ __forceinline__ T lesser(T a, T b) { return a < b || a != a ? a : b; }

template <class To, class From> __device__ __forceinline__ To bits_as(From value) {
  union { From from; To to; } both = {value};
  return both.to;
}

// Division rounds down, and gives 0 for a divisor of 0.
template <class T> __device__ __forceinline__ T floor_mod(T a, T b) {
  if (b == 0 || (T(-1) < 0 && b == T(-1))) return 0;
  T rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class T> __device__ __forceinline__ T floor_div(T a, T b) {
  if (b == 0) return 0;
  if (T(-1) < 0 && b == T(-1)) return T(0ull - a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// Replaces *p by update(*p), by way of the aligned Word that holds it.
template <class Word, class T, class Update>
__device__ __forceinline__ void atomically(T* p, Update update) {
  unsigned long long offset = (unsigned long long)p % sizeof(Word);
  Word* word = (Word*)((char*)p - offset);
  union { Word word; T at[sizeof(Word) / sizeof(T)]; } next = {*word};
  for (Word seen = next.word;; seen = next.word) {
    next.at[offset / sizeof(T)] = update(next.at[offset / sizeof(T)]);
    if (next.word == seen) return;
    next.word = atomicCAS(word, seen, next.word);
    if (next.word == seen) return;
  }
}

// The hardware's atomic addition flushes subnormals. With a term this large, that cannot show.
__device__ __forceinline__ void add_exactly(float* p, float term) {
  if (fabsf(term) < 0x1p-100f) atomically<unsigned>(p, [=](float old) { return old + term; });
  else atomicAdd(p, term);
}
