// Deformable convolution, forward.
//
// The weights and a few images are packed first. A task then owns a block of points and a run of
// filters. For each slab it samples a tile of columns, which never leaves the L2 cache, and
// multiplies it into the block's sums. An output is always summed in the order of the slabs, so the
// blocks can follow the size of the team.
#include <numeric>

#include "cpu/ops/deform_conv/sampler.hpp"
#include "cpu/primitives/gemm.hpp"
#include "cpu/runtime/operators.hpp"
#include "runtime/carver.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu::deform {
namespace {

// A row of columns: 64 float32 channels of a 3x3 kernel.
constexpr int64_t kSlabBytes = 2304;
// Of a block's sums. The more rows a block has, the fewer times a row of pixels is fetched.
constexpr int64_t kSumBytes = 1 << 20;
// With a single slab, larger blocks save nothing. This many tiles leave the cache to the pixels.
constexpr int64_t kLoneSlabTiles = 10;
// Beyond this many filters, sampling the columns again costs next to nothing.
constexpr int64_t kMostFilters = 512;
// With fewer points, a block would wait for its weights.
constexpr int64_t kFewestPoints = 24;
// The images that are packed at a time stay in the last cache, and reuse the same pages.
constexpr int64_t kWaveBytes = 16 << 20;
constexpr int64_t kPixelsPerTask = 1024;

// Filters, and all the slabs that they read.
struct Run {
  Range slabs, filters;
};

template <class T>
class Forward {
 public:
  Forward(const Context& context, const DeformConv& request)
      : layer_(request), blocking_(request, kLanes<T>, kSlabBytes / sizeof(T)) {
    const int64_t work = work_of(layer_, kLanes<T>) + layer_.input.elements() / kLanes<T>;
    team_ = team_size(work, work);
    image_size_ = blocking_.planes() * PackedPlanes<T>::length(layer_.input.pixels());
    if (blocking_.sparse) image_size_ = 0;
    const int64_t fitting = kWaveBytes / sizeof(T) / std::max<int64_t>(image_size_, 1);
    waves_ = divide_up(layer_.input.batch, std::max<int64_t>(fitting, 1));
    const int64_t images = divide_up(layer_.input.batch, waves_);
    cut_runs(images);
    weights_.resize(blocking_.slabs.size()), scratch_.resize(team_);
    memory_ = Workspace<char>(context, carve(nullptr, images));
    carve(memory_.get(), images);
  }

  void compute() const {
    pack_all_weights();
    for (int64_t wave = 0; wave < waves_; ++wave) {
      const Range images = Range{0, layer_.input.batch}.share(wave, waves_);
      if (!blocking_.sparse) pack_images(images);
      const int64_t size = block_size(images.size()), runs = runs_.size();
      const int64_t blocks = divide_up(layer_.points(), size);
      parallel_for(team_, images.size() * runs * blocks, [&](int64_t task, int thread) {
        const int64_t image = task / blocks / runs;
        compute_block(images.begin + image, planes_of(image), runs_[task / blocks % runs],
                      piece(task % blocks, size, layer_.points()), scratch_[thread]);
      });
    }
  }

 private:
  // The filters of one register tile. Their packed weights are contiguous.
  static constexpr int64_t kStrip = kTileVectors * kLanes<T>;

  // A run ends where a group does. Its filters are split further if the points alone would leave
  // threads idle.
  void cut_runs(int64_t images) {
    const int64_t blocks = images * layer_.groups * divide_up(layer_.points(), 2 * kFewestPoints);
    const int64_t splits =
        std::max(divide_up(team_, blocks), divide_up(blocking_.group_filters, kMostFilters));
    const int64_t most = round_up(divide_up(blocking_.group_filters, splits), kStrip);
    for (int64_t first = 0, s = 0; s < std::ssize(blocking_.slabs); ++s) {
      const Slab& slab = blocking_.slabs[s];
      if ((slab.channel + slab.width) % blocking_.group_channels != 0) continue;
      const Range filters{blocking_.slabs[first].filters.begin, slab.filters.end};
      const int64_t size = blocking_.lanewise ? filters.size() : most;
      for (int64_t i = 0; i < divide_up(filters.size(), size); ++i) {
        runs_.push_back({{first, s + 1}, filters.piece(i, size)});
      }
      run_filters_ = std::max(run_filters_, round_up(std::min(size, filters.size()), kLanes<T>));
      first = s + 1;
    }
    int64_t tiles = std::max<int64_t>(kSumBytes / sizeof(T) / run_filters_ / kTilePoints, 1);
    if (runs_[0].slabs.size() == 1) tiles = std::min(tiles, kLoneSlabTiles);
    most_points_ = std::min(tiles * kTilePoints, layer_.points());
  }

  // Aims at a whole number of tasks for each thread.
  int64_t block_size(int64_t images) const {
    const int64_t step = team_ / std::gcd<int64_t>(team_, images * runs_.size());
    const int64_t blocks = round_up(divide_up(layer_.points(), most_points_), step);
    const int64_t size = divide_up(layer_.points(), blocks);
    return std::min(round_up(size, size > 2 * kTilePoints ? 2 * kFewestPoints : kFewestPoints / 2),
                    most_points_);
  }

  // One thread's buffers.
  struct Scratch {
    T *columns, *sums, *patch;
  };

  Scratch carve_scratch(Carver& carver) const {
    // The weights pass through the columns on their way to a strip.
    const int64_t rows =
        std::max(std::min<int64_t>(kTilePoints, layer_.points()),
                 blocking_.lanewise ? 0 : std::min(kStrip, blocking_.group_filters));
    return {carver.take<T>(rows * blocking_.largest_pitch),
            carver.take<T>(round_up(most_points_, kLanes<T>) * run_filters_),
            carver.take<T>(blocking_.sparse ? patch_size<T>(layer_, blocking_) : 0)};
  }

  // Returns the bytes that the buffers take.
  int64_t carve(void* block, int64_t images) {
    const int64_t filters = blocking_.group_filters;
    Carver carver(kCacheLine, block);
    for (std::size_t s = 0; s < weights_.size(); ++s) {
      const Slab& slab = blocking_.slabs[s];
      carver(weights_[s],
             blocking_.lanewise ? filters * slab.pitch : round_up(filters, kLanes<T>) * slab.depth);
    }
    carver(bias_, layer_.filters + kLanes<T>);
    carver(images_, images * image_size_);
    for (Scratch& scratch : scratch_) scratch = carve_scratch(carver);
    return carver.bytes();
  }

  PackedPlanes<T> planes_of(int64_t image) const {
    return {images_ + image * image_size_, {0, layer_.input.pixels()}, 0};
  }

  void pack_all_weights() const {
    std::fill_n(bias_, layer_.filters + kLanes<T>, T(0));
    with_storage<T>(layer_.input.dtype, [&]<class S>(S) {
      for (int64_t f = 0; layer_.bias && f < layer_.filters; ++f) {
        bias_[f] = widen(layer_.bias.as<S>()[f]);
      }
    });

    const int64_t slabs = blocking_.slabs.size();
    const int64_t tasks = slabs * divide_up(blocking_.group_filters, kStrip);
    const int team = std::min(team_, team_size(tasks, weights_in(layer_)));
    parallel_for(team, tasks, [&](int64_t task, int thread) {
      const Slab& slab = blocking_.slabs[task % slabs];
      const Range filters = piece(task / slabs, kStrip, blocking_.group_filters);
      T* packed = weights_[task % slabs];
      if (blocking_.lanewise) return pack_weights(layer_, blocking_, slab, filters, packed);
      T *rows = scratch_[thread].columns, *strip = packed + filters.begin * slab.depth;
      const int64_t width = round_up(filters.size(), kLanes<T>);
      pack_weights(layer_, blocking_, slab, filters, rows);
      if (filters.size() < width) std::fill_n(strip, width * slab.depth, T(0));
      copy_matrix<T, T>({rows, 1, slab.pitch}, {strip, width}, slab.depth, filters.size());
    });
  }

  void pack_images(Range images) const {
    const Range pixels{0, layer_.input.pixels()};
    const int64_t slabs = blocking_.slabs.size(), pieces = divide_up(pixels.size(), kPixelsPerTask);
    const int64_t tasks = images.size() * slabs * pieces;
    const int team = std::min(team_, team_size(tasks, images.size() * image_size_));
    parallel_for(team, tasks, [&](int64_t task, int) {
      const int64_t image = task / slabs / pieces;
      pack_planes(layer_.input, images.begin + image, blocking_.slabs[task % slabs],
                  pixels.piece(task / slabs % pieces, kPixelsPerTask), planes_of(image));
    });
  }

  void compute_block(int64_t image, PackedPlanes<T> planes, const Run& run, Range points,
                     const Scratch& scratch) const {
    // A row for each point, and a column for each filter. Vectors run along whichever has stride 1.
    const Matrix<T> sums = blocking_.lanewise
                               ? Matrix<T>{scratch.sums, 1, round_up(points.size(), kLanes<T>)}
                               : Matrix<T>{scratch.sums, round_up(run.filters.size(), kLanes<T>)};
    start_from_bias(sums, points.size(), run.filters);
    if (blocking_.sparse) planes.data = scratch.patch;
    const Sweep<T> sweep{planes, scratch.columns};

    // Tiles are of even length, as a short one would wait for its weights.
    const int64_t length = round_up(divide_up(points.size(), divide_up(points.size(), kTilePoints)),
                                    blocking_.lanewise ? kLanes<T> : kFewestPoints);
    for (int64_t s = run.slabs.begin; s < run.slabs.end; ++s) {
      const Slab& slab = blocking_.slabs[s];
      for (int64_t t = 0; t * length < points.size(); ++t) {
        const Tile tile(layer_, image, points.piece(t, length));
        for (const Segment& segment : slab.segments) {
          sweep_segment(layer_, blocking_, slab, segment, tile, sweep);
        }
        const auto add = blocking_.lanewise ? &Forward::add_lanewise : &Forward::add_products;
        (this->*add)(s, sweep.columns, tile.points.size(), run.filters, sums.from(t * length, 0));
      }
    }
    write_region<T>(layer_.output, {image, run.filters, points}, sums);
  }

  void start_from_bias(Matrix<T> sums, int64_t points, Range filters) const {
    const T* bias = bias_ + filters.begin;
    if (blocking_.lanewise) {
      for (int64_t f = 0; f < filters.size(); ++f) {
        std::fill_n(sums.at(0, f), sums.column_stride, bias[f]);
      }
    } else {
      copy_matrix<T, T>({bias, 0}, sums, points, sums.row_stride);
    }
  }

  void add_products(int64_t s, const T* columns, int64_t points, Range filters,
                    Matrix<T> sums) const {
    const Slab& slab = blocking_.slabs[s];
    const T* weights = weights_[s] + (filters.begin - slab.filters.begin) * slab.depth;
    for (int64_t f = 0; f < filters.size(); f += kStrip) {
      const int64_t width = std::min(kStrip, sums.row_stride - f);
      multiply<T>(
          {.a = {columns, slab.pitch},
           .b = {weights + f * slab.depth, width, kLanes<T>},
           .c = {sums.at(0, f), sums.row_stride, kLanes<T>},
           .rows = points,
           .depth = slab.depth,
           .vectors = width / kLanes<T>,
           .add = true,
           .next_b = weights + (f + kStrip < filters.size() ? f + kStrip : 0) * slab.depth});
    }
  }

  // Each lane sums its own channel over the taps, for every filter of its group. A transposition
  // then turns lanes into vectors of points, which are added to their filters.
  void add_lanewise(int64_t s, const T* columns, int64_t points, Range filters,
                    Matrix<T> sums) const {
    using V = Vec<T>;
    constexpr int64_t kN = kLanes<T>;
    const Slab& slab = blocking_.slabs[s];
    const int64_t tap_stride = slab.segments[0].tap_stride, per_group = blocking_.group_filters;
    alignas(kCacheLine) T partial[kTilePoints * kN * kN / 2];
    const Matrix<T> partials{partial, per_group * kN, kN};
    std::fill(partials.at(points, 0), partials.at(round_up(points, kN), 0), T(0));

    for (int64_t c = 0; c < slab.width; c += kN) {
      multiply_lanewise<T>({.a = {columns + c, slab.pitch, tap_stride},
                            .b = {weights_[s] + c, tap_stride, slab.pitch},
                            .c = partials,
                            .rows = points,
                            .depth = layer_.taps(),
                            .vectors = per_group});
      const LaneFilters<T> lanes(blocking_, slab, c, filters.begin);
      for (int64_t p = 0; p < points; p += kN) {
        for (int64_t f = 0; f < per_group; ++f) {
          V block[kN];
          unroll<kN>([&](int i) { block[i] = V::load(partials.at(p + i, f)); });
          transpose(block);
          unroll<kN>([&](int i) {
            T* sum = sums.at(p, lanes.filter[i] + f);
            if (i < lanes.count) (V::load(sum) + block[i]).store(sum);
          });
        }
      }
    }
  }

  const DeformConv& layer_;
  const Blocking blocking_;
  int team_;
  int64_t waves_, image_size_, most_points_, run_filters_ = 0;
  std::vector<Run> runs_;

  Workspace<char> memory_;
  std::vector<T*> weights_;  // for each slab
  T *bias_, *images_;
  std::vector<Scratch> scratch_;  // for each thread
};

}  // namespace
}  // namespace pyops::cpu::deform

void pyops::cpu::run(const Context& context, const DeformConv& request) {
  with_type<float, double>(sum_dtype(request.input.dtype),
                           [&]<class T>(T) { deform::Forward<T>(context, request).compute(); });
}
