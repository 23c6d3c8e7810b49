// Runs a CUDA grid on one CPU thread. Blocks run one after another, and each of a block's threads
// is a fiber that runs until it must wait, so a missing barrier shows at its worst.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

struct Index3 { unsigned x, y, z; };
extern "C" { Index3 threadIdx, blockIdx, blockDim, gridDim; }

namespace {

constexpr int kWarp = 32, kSector = 32, kMostThreads = 1024, kBanks = 32;
constexpr int kStaticBytes = 48 << 10, kSharedBytes = 227 << 10;
constexpr size_t kStack = 1 << 20;
constexpr int kNobody = -1, kSeveral = -2;

enum State { kReady, kAtBarrier, kAtShuffle, kDone };
// An asynchronous instruction. It takes effect as late as it may: when its group is awaited.
struct Pending { int group, line; std::function<void()> finish; };
struct Queue { int committed; std::deque<Pending> pending; };
struct Thread {
  jmp_buf resume;
  State state;
  int line;
  std::vector<unsigned> visits;
  Queue copies, products;
  int published;  // how many times it has fenced its writes for `wgmma`
  bool has_begun;
};
struct Span { uintptr_t start; long long bytes; };
struct SharedArray { int number; Span span; };
// Who has touched a byte of shared memory since the last barrier, and who wrote it last of all.
struct Shadow { bool written, arriving; short writer, reader, author; int epoch, published; };
struct Touch { uint64_t request; uintptr_t start; int bytes; };

Thread threads[kMostThreads];
jmp_buf scheduler;
char* stacks;
int current, epoch, tensor_count, read_only, dynamic_bytes;
void (*kernel)(const long long*);
const long long *arguments, *tensor_bytes;
alignas(1024) char shared[kSharedBytes];
alignas(16) char given[kWarp][32], taken[kWarp][32];
Shadow shadows[kSharedBytes];
std::vector<SharedArray> arrays;
std::vector<Touch> touches, bank_touches;
// For each tensor, the latest block to read and to write each of its sectors.
std::vector<unsigned*> stamps;
unsigned block_number;
long long *counts, *sample;
char message[400];

void yield(State state, int line) {
  threads[current].state = state;
  threads[current].line = line;
  if (!_setjmp(threads[current].resume)) _longjmp(scheduler, 1);
}

[[noreturn]] void fault(int line, const char* format, ...) {
  int used = snprintf(message, sizeof message, "%d|thread (%u, %u, %u) of block (%u, %u, %u) ", line,
                      threadIdx.x, threadIdx.y, threadIdx.z, blockIdx.x, blockIdx.y, blockIdx.z);
  va_list rest;
  va_start(rest, format);
  vsnprintf(message + used, sizeof message - used, format, rest);
  va_end(rest);
  _longjmp(scheduler, 1);
}

void fiber() {
  for (;;) {
    yield(kDone, 0);
    kernel(arguments);
    if (auto& left = threads[current].products.pending; !left.empty())
      fault(left[0].line, "ends without waiting for a product");
  }
}

__attribute__((noinline)) void create(int thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks + thread * kStack;
  context.uc_stack.ss_size = kStack;
  makecontext(&context, fiber, 0);
  current = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void resume(int thread) {
  current = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
               thread / blockDim.x / blockDim.y};
  if (!_setjmp(scheduler)) _longjmp(threads[thread].resume, 1);
}

// Says whether these threads all wait at one place; if not, that is the fault.
bool agree(int first, int end, State state, const char* what) {
  const Thread* waiting = std::find_if(threads + first, threads + end,
                                       [&](const Thread& t) { return t.state == state; });
  if (waiting == threads + end) return false;
  for (int t = first; t < end; t++) {
    if (threads[t].state != state || threads[t].line != waiting->line) {
      snprintf(message, sizeof message, "%d|thread %d of block (%u, %u, %u) misses a %s that others "
               "wait at", waiting->line, t, blockIdx.x, blockIdx.y, blockIdx.z, what);
      return false;
    }
  }
  return true;
}

void run_warp(int first, int end, bool backwards) {
  do {
    memcpy(taken, given, sizeof taken);
    for (int k = first; k < end && !*message; k++) resume(backwards ? first + end - 1 - k : k);
  } while (!*message && agree(first, end, kAtShuffle, "shuffle"));
}

bool in_order(const Touch& a, const Touch& b) {
  return a.request != b.request ? a.request < b.request : a.start < b.start;
}

// A request is one warp's nth visit to one access. It moves each 32-byte sector that it touches.
void count_transactions() {
  std::sort(touches.begin(), touches.end(), in_order);
  for (size_t k = 0; k < touches.size();) {
    uintptr_t end = 0, sector = 0, bytes = 0;
    for (uint64_t request = touches[k].request; k < touches.size() && touches[k].request == request; k++) {
      uintptr_t start = std::max(touches[k].start, end), stop = touches[k].start + touches[k].bytes;
      if (stop <= start) continue;
      bytes += stop - start;
      end = stop;
      counts[1] += (stop - 1) / kSector + 1 - std::max(start / kSector, sector);
      sector = (stop - 1) / kSector + 1;
    }
    counts[0] += 1;
    counts[2] += (bytes + kSector - 1) / kSector;
    counts[3] += bytes;
  }
}

// Shared memory serves 128 bytes' worth of a warp's lanes at a time, and each bank one word.
void count_conflicts() {
  std::sort(bank_touches.begin(), bank_touches.end(), in_order);
  for (size_t k = 0; k < bank_touches.size();) {
    int words[kBanks] = {};
    uintptr_t end = 0;
    for (uint64_t phase = bank_touches[k].request; k < bank_touches.size() && bank_touches[k].request == phase; k++) {
      const Touch& touch = bank_touches[k];
      for (end = std::max(end, touch.start / 4); end * 4 < touch.start + touch.bytes; end++)
        words[end % kBanks]++;
    }
    counts[5] += 1;
    counts[6] += *std::max_element(words, words + kBanks) - 1;
  }
}

void run_block(int size, bool backwards) {
  arrays.clear();
  touches.clear();
  bank_touches.clear();
  block_number++;
  for (Thread* t = threads; t < threads + size; t++) {
    t->visits.clear();
    t->copies = t->products = {};
    t->has_begun = false;
  }
  int warps = (size + kWarp - 1) / kWarp;
  do {
    epoch++;
    for (int k = 0; k < warps && !*message; k++) {
      int first = (backwards ? warps - 1 - k : k) * kWarp;
      run_warp(first, std::min(first + kWarp, size), backwards);
    }
  } while (!*message && agree(0, size, kAtBarrier, "barrier"));
  if (counts) count_transactions(), count_conflicts();
}

void watch_shared(uintptr_t start, int bytes, bool writes, int line) {
  Shadow* first = shadows + (start - (uintptr_t)shared);
  for (Shadow* s = first; s < first + bytes; s++) {
    if (s->arriving)
      fault(line, "%s shared memory before waiting for a copy to it", writes ? "writes" : "reads");
    if (s->epoch != epoch) s->epoch = epoch, s->writer = s->reader = kNobody;
    short other = writes ? s->reader : s->writer, &own = writes ? s->writer : s->reader;
    if (other != kNobody && other != current)
      fault(line, "%s shared memory that another thread %s, with no barrier between",
            writes ? "writes" : "reads", writes ? "read" : "wrote");
    if (!writes && !s->written) fault(line, "reads shared memory that nothing has written");
    own = own == kNobody || own == current ? current : kSeveral;
    if (writes) s->written = true, s->author = current, s->published = threads[current].published;
  }
}

// Names the warp's request that this thread's next visit to `site` is part of.
uint64_t request_at(int site) {
  std::vector<unsigned>& visits = threads[current].visits;
  if ((int)visits.size() <= site) visits.resize(site + 1);
  return (uint64_t)(current / kWarp) << 56 | (uint64_t)site << 32 | visits[site]++;
}

}  // namespace

extern "C" {

void* emulate_access(const void* base, long long index, int size, int count, int writes, int line) {
  const char* verb = writes ? "writes" : "reads";
  long long length = -1;
  bool on_chip = false;
  int tensor = -1;
  for (const SharedArray& array : arrays)
    if (array.span.start == (uintptr_t)base)
      length = std::max(length, array.span.bytes / size), on_chip = true;
  for (int k = writes ? read_only : 0; k < tensor_count; k++)
    if (arguments[k] == (long long)base && tensor_bytes[k] / size > length)
      length = tensor_bytes[k] / size, tensor = k;
  if (length < 0) fault(line, "%s memory that it was not given for that", verb);
  if (index < 0 || index > length - count)
    fault(line, "%s out of bounds: %d element(s) at %lld, of %lld", verb, count, index, length);
  uintptr_t start = (uintptr_t)base + index * size;
  if (start % (size * count)) fault(line, "%s %d bytes at a misaligned address", verb, size * count);
  if (on_chip) {
    watch_shared(start, size * count, writes, line);
    uint64_t phase = current % kWarp * std::max(size * count, 4) / (4 * kBanks);
    if (counts) bank_touches.push_back({request_at(2 * line + writes) | phase << 62, start, size * count});
  } else if (counts) {
    touches.push_back({request_at(2 * line + writes), start, size * count});
    unsigned& stamp = stamps[tensor][2 * (start / kSector - (uintptr_t)base / kSector) + writes];
    counts[4] += stamp != block_number;
    if (sample && !stamp) sample[2 + 2 * tensor + writes]++;
    stamp = block_number;
  }
  return (void*)start;
}

long long emulate_local(long long index, long long length, int line) {
  if (index < 0 || index >= length)
    fault(line, "goes out of bounds in its own array: at %lld, of %lld", index, length);
  return index;
}

// An array that is declared has an `offset` of -1, and follows the one before.
void* emulate_shared(int number, int bytes, int offset) {
  for (const SharedArray& array : arrays)
    if (array.number == number) return (void*)array.span.start;
  size_t used = arrays.empty() ? 0 : arrays.back().span.start + arrays.back().span.bytes - (uintptr_t)shared;
  used = offset < 0 ? (used + 15) / 16 * 16 : offset;
  int most = offset < 0 ? kStaticBytes : std::min(dynamic_bytes, kSharedBytes);
  if (used + bytes > most) fault(0, "needs more than %d bytes of shared memory", most);
  memset(shared + used, 0xFF, bytes);
  std::fill_n(shadows + used, bytes, Shadow{false, false, kNobody, kNobody});
  arrays.push_back({number, {(uintptr_t)shared + used, bytes}});
  return shared + used;
}

void emulate_barrier(int line) { yield(kAtBarrier, line); }

const char* emulate_exchange(const void* mine, int bytes, int line) {
  if ((current | (kWarp - 1)) >= (int)(blockDim.x * blockDim.y * blockDim.z))
    fault(line, "shuffles in a warp that is not whole");
  memcpy(given[current % kWarp], mine, bytes);
  yield(kAtShuffle, line);
  return taken[0];
}

float widen(unsigned short half) {
  int exponent = half >> 10 & 31, fraction = half & 1023;
  float size = exponent == 31 ? (fraction ? NAN : INFINITY)
               : exponent     ? std::ldexp(1024.0f + fraction, exponent - 25)
                              : std::ldexp((float)fraction, -24);
  return half >> 15 ? -size : size;
}

unsigned short narrow(float value) {
  if (value != value) return 0x7FFF;
  int sign = std::signbit(value) << 15;
  float size = std::fabs(value);
  if (size >= 65520) return sign | 0x7C00;
  int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  return sign | (((exponent + 14) << 10) + (int)std::nearbyint(std::ldexp(size, 10 - exponent)));
}

// Returns "" or "line|fault". `shape` is the grid, the block and its dynamic shared memory.
// `totals`, if given, gains the counts that `Traffic` in emulator.py describes.
// `part`, if given, has the first block to run and the one to stop at. After those it gains, for
// each tensor, how many different sectors are read and written.
const char* emulate_launch(void (*entry)(const long long*), const long long* values,
                           const long long* bytes, int tensors, int inputs, const long long* shape,
                           int backwards, long long* totals, long long* part) {
  kernel = entry, arguments = values, tensor_bytes = bytes, counts = totals, sample = part;
  tensor_count = tensors, read_only = inputs, dynamic_bytes = shape[6], *message = 0, epoch = 0;
  gridDim = {(unsigned)shape[0], (unsigned)shape[1], (unsigned)shape[2]};
  blockDim = {(unsigned)shape[3], (unsigned)shape[4], (unsigned)shape[5]};
  int size = blockDim.x * blockDim.y * blockDim.z;
  if (!stacks) {
    void* memory = mmap(nullptr, kMostThreads * kStack, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return "0|there is no memory for the threads' stacks";
    stacks = (char*)memory;
  }
  for (int t = 0; t < size; t++) create(t);
  for (int k = 0; totals && k < tensors; k++) {
    stamps.push_back((unsigned*)calloc(2 * (bytes[k] / kSector + 2), sizeof(unsigned)));
    if (!stamps.back()) strcpy(message, "0|there is no memory to count transactions in");
  }
  long long blocks = part ? part[1] : shape[0] * shape[1] * shape[2];
  for (long long k = part ? part[0] : 0; k < blocks && !*message; k++) {
    long long b = backwards ? blocks - 1 - k : k;
    blockIdx = {unsigned(b % shape[0]), unsigned(b / shape[0] % shape[1]), unsigned(b / shape[0] / shape[1])};
    run_block(size, backwards);
  }
  for (unsigned* stamp : stamps) free(stamp);
  stamps.clear();
  return message;
}

}
