// The nearest modes, which copy elements of any type as words of their size.
//
// A row is picked into a line once, and written as often as it repeats. Where the words of a vector
// come from neighbours, as in all enlarging, picking them is one load and one permutation.
#include "cpu/ops/resize/plan.hpp"
#include "cpu/primitives/stream.hpp"

namespace pyops::cpu::resize {
namespace {

// The words of a line, which stays in the L1 cache with its offsets.
constexpr int64_t kLineLength = 2048;
// A pixel of this many bytes is copied as a whole.
constexpr int64_t kWidePixel = 32;
// A shorter row has too few whole cache lines to stream.
constexpr int64_t kLongRowBytes = 512;

struct Plan : Problem {
  int64_t word_bytes, words_per_element, pixel_words, tile_pixels, rows;

  explicit Plan(const Problem& problem)
      : Problem(problem),
        word_bytes(std::min(size_of(source.dtype), 8)),
        words_per_element(size_of(source.dtype) / word_bytes),
        pixel_words(channels * words_per_element),
        tile_pixels(std::clamp<int64_t>(kLineLength / pixel_words, 1, target.size[0])),
        rows(planes * target.size[2] * target.size[1]) {}

  bool has_wide_pixels() const { return pixel_words * word_bytes >= kWidePixel; }
};

template <class Word>
class alignas(kCacheLine) Picker {
  using V = Vec<std::conditional_t<sizeof(Word) == 8, uint64_t, std::uint32_t>>;
  using Index = typename V::Index;

 public:
  Picker(const Plan& plan, Carver& carver) : plan_(plan) {
    const int64_t words = plan.tile_pixels * plan.pixel_words;
    carver(offsets_, words), carver(line_, words + V::kSize);
    carver(windows_, plan.has_wide_pixels() ? 0 : words / V::kSize + 1);
  }

  void move_to(Range pixels) {
    if (pixels == pixels_) return;
    pixels_ = pixels;
    const int64_t stride = plan_.source.stride[0] * plan_.words_per_element;
    const int64_t offsets_per_pixel = plan_.has_wide_pixels() ? 1 : plan_.pixel_words;
    count_ = 0;
    for (int64_t x = pixels.begin; x < pixels.end; ++x) {
      const int64_t first = ResizeRow::nearest_input(plan_.table[0].axis, x) * stride;
      for (int64_t word = 0; word < offsets_per_pixel; ++word) offsets_[count_++] = first + word;
    }
    // The 128-bit instruction sets have no variable permutation to speak of.
    const bool permutes = kVectorBytes > 16 && stride == plan_.pixel_words;
    permuted_ = permutes && !plan_.has_wide_pixels() && find_windows(plan_.source.size[0] * stride);
  }

  void copy(Range rows) const {
    const Image &from = plan_.source, &to = plan_.target;
    const int64_t pitch = to.size[0] * plan_.pixel_words;
    const int64_t words = pixels_.size() * plan_.pixel_words, bytes = words * sizeof(Word);
    const bool streamed = is_streamed(to) && bytes >= kLongRowBytes;
    Word* row = to.as<Word>() + rows.begin * pitch + pixels_.begin * plan_.pixel_words;
    const Word* picked = nullptr;
    for (int64_t left = rows.size(), slice = rows.begin / to.size[1], y = rows.begin % to.size[1];
         left > 0; ++slice, y = 0) {
      const int64_t z = ResizeRow::nearest_input(plan_.table[2].axis, slice % to.size[2]);
      const int64_t origin = plan_.offset_of(slice / to.size[2]) + z * from.stride[2];
      for (; y < to.size[1] && left > 0; ++y, --left, row += pitch) {
        const int64_t offset =
            origin + ResizeRow::nearest_input(plan_.table[1].axis, y) * from.stride[1];
        const Word* source = from.as<Word>() + offset * plan_.words_per_element;
        if (bytes <= kWidePixel && !plan_.has_wide_pixels()) {
          for (int64_t i = 0; i < words; ++i) row[i] = source[offsets_[i]];
          continue;
        }
        if (source != picked) pick(picked = source);
        write_bytes(row, line_, bytes, streamed);
      }
    }
  }

 private:
  // The words of a vector, among the two vectors' worth from `base` on.
  struct Window {
    Index index;
    int64_t base;
  };

  bool find_windows(int64_t row_words) {
    constexpr int64_t kWindow = 2 * V::kSize;
    if (row_words < kWindow) return false;
    for (int64_t first = 0; first < count_; first += V::kSize) {
      const int64_t *begin = offsets_ + first, *end = offsets_ + std::min(first + V::kSize, count_);
      Window& window = windows_[first / V::kSize];
      window = {Index(0), std::min(*std::min_element(begin, end), row_words - kWindow)};
      for (int lane = 0; begin + lane < end; ++lane) {
        if (begin[lane] - window.base >= kWindow) return false;
        window.index.raw[lane] = begin[lane] - window.base;
      }
    }
    return true;
  }

  void pick(const Word* source) const {
    constexpr int64_t kPrefetchWords = 4096 / sizeof(Word);
    Word* const line = line_;
    const int64_t count = count_;
    if (permuted_) {
      const Window* window = windows_;
      for (int64_t i = 0; i < count; i += V::kSize, ++window) {
        const Word* near = source + window->base;
        prefetch(near, kPrefetchWords);
        permute(V::load(near), V::load(near + V::kSize), window->index).store(line + i);
      }
    } else if (plan_.has_wide_pixels()) {
      const int64_t words = plan_.pixel_words;
      for (int64_t i = 0; i < count; ++i) {
        std::memcpy(line + i * words, source + offsets_[i], words * sizeof(Word));
      }
    } else {
      const int64_t* const offsets = offsets_;
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) line[i] = source[offsets[i]];
    }
  }

  const Plan& plan_;
  int64_t* offsets_;  // in a row, of each word or each wide pixel
  Word* line_;
  Window* windows_;
  Range pixels_;
  int64_t count_ = 0;
  bool permuted_ = false;
};

}  // namespace

void copy_nearest(const Context& context, const Problem& problem) {
  const Plan plan(problem);
  const int64_t width = plan.target.size[0], tiles = divide_up(width, plan.tile_pixels);
  const int team = team_size(tiles * plan.rows, plan.target.elements() / 2);
  const int64_t shares =
      std::min(divide_up(team == 1 ? 1 : team * kTasksPerThread, tiles), plan.rows);
  const DType word = plan.words_per_element > 1 ? DType::u64 : bits_dtype(plan.source.dtype);
  with_type<uint8_t, uint16_t, uint32_t, uint64_t>(word, [&]<class Word>(Word) {
    const PerThread<Picker<Word>> pickers(context, team, plan);
    parallel_for(team, tiles * shares, [&](int64_t task, int thread) {
      pickers[thread].move_to(piece(task / shares, plan.tile_pixels, width));
      pickers[thread].copy(Range{0, plan.rows}.share(task % shares, shares));
    });
  });
}

}  // namespace pyops::cpu::resize
