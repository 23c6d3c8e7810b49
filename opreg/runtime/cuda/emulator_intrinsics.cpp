// Models of the asynchronous copies and the matrix instructions, from the PTX manual.
// This is compiled after emulator.cpp, as one unit with it.

namespace {

enum Element { f16, bf16, s8, u8 };
constexpr int kWords = 8;  // of a row or a column, in one instruction's depth
struct Line { unsigned words[kWords]; };

float half_value(unsigned short bits, int type) {
  static const std::vector<float> widened = [] {
    std::vector<float> all(1 << 16);
    for (int k = 0; k < 1 << 16; k++) all[k] = widen(k);
    return all;
  }();
  uint32_t wide = (uint32_t)bits << 16;
  float value;
  memcpy(&value, &wide, 4);
  return type == f16 ? widened[bits] : value;
}

// The manual leaves the order and the rounding of a float sum open. Tensor cores add all of an
// instruction's products at once and round toward zero, so no chain of multiply-adds has their bits.
void add_dot(void* total, const Line& row, int row_type, const Line& column, int column_type) {
  auto byte = [](unsigned word, int type) { return type == s8 ? (int)(int8_t)word : (int)(uint8_t)word; };
  double sum = 0;
  for (int k = 0; k < kWords; k++) {
    unsigned a = row.words[k], b = column.words[k];
    for (int shift = 0; shift < 32; shift += row_type <= bf16 ? 16 : 8) {
      if (row_type <= bf16)
        sum += (double)half_value(a >> shift, row_type) * half_value(b >> shift, column_type);
      else
        *(unsigned*)total += byte(a >> shift, row_type) * byte(b >> shift, column_type);
    }
  }
  if (row_type > bf16) return;
  sum += *(float*)total;
  float nearest = sum;
  bool is_beyond = std::isfinite(nearest) && std::fabs(nearest) > std::fabs(sum);
  *(float*)total = is_beyond ? std::nextafter(nearest, 0.f) : nearest;
}

// Four neighbouring lanes hold a line between them: a word each of its first half, and of its second.
Line gathered(const char* warp, int line, int first, int second) {
  Line found;
  for (int k = 0; k < kWords; k++)
    found.words[k] = ((const unsigned*)(warp + 32 * (4 * line + k % 4)))[k < 4 ? first : second];
  return found;
}

// A matrix in shared memory, as a `wgmma` descriptor gives it.
struct Described {
  unsigned start, leading, stride, width;
  bool transposed;

  Described(unsigned long long bits, bool transposed)
      : start((bits & 0x3FFF) << 4), leading((bits >> 16 & 0x3FFF) << 4),
        stride((bits >> 32 & 0x3FFF) << 4), width(256 >> (bits >> 62)), transposed(transposed) {}

  // Where the `k`th pair of bytes of a row or a column lies.
  unsigned at(int line, int k) const {
    unsigned plain = transposed ? 2 * line / width * leading + 2 * line % width + k / 8 * stride + k % 8 * width
                                : line / 8 * stride + line % 8 * width + 2 * k;
    return (start + plain) ^ ((start + plain) >> 7 & (width / 16 - 1)) << 4;
  }

  Line read(int line) const {
    unsigned short pairs[2 * kWords];
    for (int k = 0; k < 2 * kWords; k++) memcpy(pairs + k, shared + at(line, k), 2);
    Line found;
    memcpy(&found, pairs, sizeof found);
    return found;
  }

  // The four warps all read the whole matrix. Each thread checks a share, which is far quicker.
  void watch(int lines, int source_line) const {
    for (int line = current % (4 * kWarp); line < lines; line += 4 * kWarp) {
      for (int k = 0; k < 2 * kWords; k++) {
        if (at(line, k) + 2 > dynamic_bytes) fault(source_line, "multiplies out of bounds");
        watch_shared((uintptr_t)shared + at(line, k), 2, false, source_line);
        const Shadow& s = shadows[at(line, k)];
        if (s.published == threads[s.author].published)
          fault(source_line, "multiplies shared memory whose writer has not published it");
      }
    }
  }
};

Queue& queue(bool products) { return products ? threads[current].products : threads[current].copies; }

void defer(bool products, int line, std::function<void()> finish) {
  queue(products).pending.push_back({queue(products).committed, line, std::move(finish)});
}

}  // namespace

extern "C" {

unsigned shared_address(const void* p) { return (const char*)p - shared; }
void publish_shared() { threads[current].published++; }
void begin_products() { threads[current].has_begun = true; }

void emulate_commit(bool products) {
  queue(products).committed++;
  if (products) threads[current].has_begun = false;
}

void emulate_await(bool products, int allowed) {
  Queue& own = queue(products);
  for (; !own.pending.empty() && own.pending[0].group < own.committed - allowed; own.pending.pop_front())
    own.pending[0].finish();
}

void emulate_copy(void* to, const void* from, int bytes, int line) {
  Shadow* first = shadows + shared_address(to);
  for (int k = 0; k < bytes; k++) first[k].arriving = true;
  defer(false, line, [=] {
    for (int k = 0; k < bytes; k++) first[k].arriving = false;
    watch_shared((uintptr_t)to, bytes, true, line);
    from ? memcpy(to, from, bytes) : memset(to, 0, bytes);
  });
}

void emulate_ldmatrix(unsigned* to, const void* row, bool transposed, int line) {
  const char* warp = emulate_exchange(row, 16, line);
  int group = current % kWarp / 4, pair = current % 4 * 2;
  for (int matrix = 0; matrix < 4; matrix++) {
    auto at = [&](int r, int c) { return ((const unsigned short*)(warp + 32 * (8 * matrix + r)))[c]; };
    auto own = [&](int k) -> unsigned { return transposed ? at(pair + k, group) : at(group, pair + k); };
    to[matrix] = own(0) | own(1) << 16;
  }
}

void emulate_mma(void* c, const void* a, const void* b, int a_type, int b_type, int line) {
  unsigned mine[6];
  memcpy(mine, a, 16);
  memcpy(mine + 4, b, 8);
  const char* warp = emulate_exchange(mine, sizeof mine, line);
  for (int slot = 0; slot < 4; slot++)
    add_dot((unsigned*)c + slot, gathered(warp, current % kWarp / 4, slot / 2, slot / 2 + 2), a_type,
            gathered(warp, current % 4 * 2 + slot % 2, 4, 5), b_type);
}

void emulate_wgmma(void* c, int columns, const unsigned* held, unsigned long long a, int a_type,
                   bool a_transposed, unsigned long long b, int b_type, bool b_transposed, int line) {
  if (blockDim.x * blockDim.y * blockDim.z % (4 * kWarp)) fault(line, "multiplies in part of a warpgroup");
  if (!threads[current].has_begun) fault(line, "multiplies without a fence on its registers");
  unsigned mine[4] = {};
  if (held) memcpy(mine, held, sizeof mine);
  const char* warp = emulate_exchange(mine, sizeof mine, line);
  int group = current % kWarp / 4, first = current / kWarp % 4 * 16 + group;
  Line upper = gathered(warp, group, 0, 2), lower = gathered(warp, group, 1, 3);
  Described left(a, a_transposed), right(b, b_transposed);
  auto watch = [=] { left.watch(held ? 0 : 64, line), right.watch(columns, line); };
  watch();
  defer(true, line, [=] {
    watch();
    if (held && memcmp(mine, held, sizeof mine)) fault(line, "changes an operand before its product ends");
    Line rows[2] = {held ? upper : left.read(first), held ? lower : left.read(first + 8)};
    for (int k = 0; k < columns / 4; k++) {
      Line column = right.read(k / 2 * 8 + current % 4 * 2 + k % 2);
      for (int row = 0; row < 2; row++)
        add_dot((unsigned*)c + k / 2 * 4 + 2 * row + k % 2, rows[row], a_type, column, b_type);
    }
  });
}

}
