// The gradient of the value.
//
// An atomic for each tap would take most of the backward pass. But the taps of neighbouring queries
// fall on few pixels, and so do those of any queries on a coarse level. So a block takes a tile of
// queries of one head on one level, and sorts their taps by pixel in shared memory. Each team of
// lanes then walks an equal stretch of that list, sums in registers, and adds to global memory only
// where the pixel changes. In an encoder that leaves about one atomic in six.
//
// The sort is by counting, into bins that several pixels may share. That costs only more atomics.
#include "cuda/accumulate/packs.cuh"
#include "cuda/accumulate/scatter.cuh"
#include "cuda/ops/deform_attention/layer.cuh"
#include "cuda/runtime/dependent_launch.cuh"

namespace pyops::cuda::attention {
namespace {

// A round takes this many points of each query, and a thread two of those.
constexpr int kRoundPoints = 4, kOwnPoints = 2, kQueryThreads = kRoundPoints / kOwnPoints;
constexpr int kOwnTaps = kOwnPoints * kTaps, kOwnBins = 4;
constexpr int kThreads = 256, kQueries = kThreads / kQueryThreads, kBins = kThreads * kOwnBins;
// A team reads a slab of 128 bytes of channels, which is one pass over the banks.
constexpr int kTeamLanes = 8;
// A team takes kStep entries at a time. A stretch is an odd number of 16-byte units, which keeps
// the teams of a warp to different banks, and all teams' stretches together hold a round's taps.
constexpr int kStep = 6, kStretch = 11 * kStep;
static_assert(kThreads / kTeamLanes * kStretch >= kThreads * kOwnTaps);

template <class Real>
struct Tiles {
  Layer<Real> layer;
  Divisor<int32_t> levels, heads, tiles;  // a block's number, from the inside out
  Array upstream;
  Accumulator<Real> sums;
};

// A tap in the sorted list.
template <class Real>
struct Entry {
  using Tag = std::make_unsigned_t<IndexOf<Real>>;
  static constexpr Tag kNone = ~Tag{0};

  Tag tag;  // its pixel times the tile's queries, plus its query's place in the tile
  Real factor;
};

template <class Real>
struct Shared {
  Pack<Real, kPackCount<Real>> upstream[kQueries][kTeamLanes];
  alignas(16) Entry<Real> entries[kThreads * kOwnTaps + kStep];
  alignas(16) int bins[kBins];  // how many taps each has, and then where they start
  int warp_totals[kThreads / kWarp];
};

// If kPacked, a lane has neighbouring channels and adds them in one atomic. Otherwise a team's
// lanes have neighbouring ones, so that their single atomics coalesce.
template <class Real, bool kPacked>
class Tile {
  using Index = IndexOf<Real>;
  using Tag = typename Entry<Real>::Tag;
  static constexpr int kCount = kPackCount<Real>, kSlab = kTeamLanes * kCount;

 public:
  __device__ __forceinline__ explicit Tile(const Tiles<Real>& tiles)
      : tiles_(tiles), layer_(tiles.layer), shared_(*shared_memory<Shared<Real>>()) {
    const auto [plane, number] = tiles.levels.divide(blockIdx.x);
    const auto [patch, head] = tiles.heads.divide(plane);
    const auto [image, tile] = tiles.tiles.divide(patch);
    const Index visit = Index{tile} * kQueries + threadIdx.x / kQueryThreads;
    level_ = layer_.level(number);
    first_point_ = number > 0 ? layer_.level(number - 1).end_point : 0;
    live_ = visit < layer_.queries;
    row_ = layer_.row_of(image, layer_.query_at(live_ ? visit : 0), head);
    first_sum_ = ((int64_t{image} * layer_.pixels + level_.first_pixel) * layer_.heads + head) *
                 layer_.channels;
  }

  __device__ __forceinline__ void run() const {
#pragma unroll 1
    for (Index first = first_point_; first < level_.end_point; first += kRoundPoints) {
      const int total = sort(first + threadIdx.x % kQueryThreads * kOwnPoints);
      wait_for_primary();
#pragma unroll 1
      for (Index slab = 0; slab < layer_.channels; slab += kSlab) {
        if (slab > 0) stage(slab);
        __syncthreads();
        walk(slab, total);
        if (slab + kSlab < layer_.channels || first + kRoundPoints < level_.end_point)
          __syncthreads();
      }
    }
  }

 private:
  // The i-th of this lane's channels.
  static __device__ __forceinline__ Index channel_of(Index slab, int i) {
    const int lane = threadIdx.x % kTeamLanes;
    return slab + (kPacked ? lane * kCount + i : i * kTeamLanes + lane);
  }

  // Each warp brings a slab of its own queries' upstream gradients into shared memory.
  __device__ __forceinline__ void stage(Index slab) const {
    constexpr int kTeams = kWarp / kTeamLanes, kEach = kWarp / kQueryThreads / kTeams;
    const int first =
        threadIdx.x / kWarp * (kWarp / kQueryThreads) + threadIdx.x % kWarp / kTeamLanes;
    int64_t starts[kEach];
    for (int n = 0; n < kEach; ++n) {
      starts[n] =
          __shfl_sync(kAllLanes, row_, (first + n * kTeams) * kQueryThreads) * layer_.channels;
    }
    with_elements<Real>(tiles_.upstream, [&]<class T>(const T* upstream) {
      const auto at = [&](int n, int i) {  // Channels past the last are never added.
        return upstream + starts[n] +
               min(channel_of(slab, i), layer_.channels - (kPacked ? kCount : 1));
      };
      Pack<T, kCount> packs[kEach];
      for (int n = 0; n < kEach; ++n) {
        if constexpr (kPacked) packs[n] = fetch_pack<kCount>(at(n, 0));
        for (int i = 0; !kPacked && i < kCount; ++i) packs[n][i] = fetch(at(n, i));
      }
      for (int n = 0; n < kEach; ++n) {
        store_pack(shared_.upstream[first + n * kTeams][threadIdx.x % kTeamLanes].at,
                   widen(packs[n]));
      }
    });
  }

  // Lists a round's taps, of which this thread has those of point k and the next, and stages the
  // first slab. Returns how many there are. A barrier must follow.
  __device__ __forceinline__ int sort(Index k) const {
    const auto fetch_point = [&](int p) {
      return layer_.given(row_ * layer_.points + min(k + p, level_.end_point - 1));
    };
    const Given<Real> given[kOwnPoints] = {fetch_point(0), fetch_point(1)};
    store_pack(shared_.bins + threadIdx.x * kOwnBins, Pack<int, kOwnBins>{});
    stage(0);

    // No two pixels share a bin if the level is small, or within a window that is this wide.
    constexpr int kWindow = 37;
    const Index pitch = level_.width * level_.height <= kBins ? level_.width : kWindow;
    Entry<Real> entries[kOwnTaps];
    int bins[kOwnTaps], ranks[kOwnTaps] = {};
    for (int p = 0; p < kOwnPoints; ++p) {
      const auto point = layer_.locate(level_, given[p]);
      const Real weight = layer_.weight(given[p]);
      for (int tap = 0; tap < kTaps; ++tap) {
        const bool counts = point.counts(tap) & live_ & (k + p < level_.end_point);
        bins[p * kTaps + tap] =
            counts ? (point.line(tap) * pitch + point.column(tap)) & (kBins - 1) : -1;
        entries[p * kTaps + tap] = {Tag(point.pixel(tap)) * kQueries + threadIdx.x / kQueryThreads,
                                    point.factor(tap, weight)};
      }
    }
    __syncthreads();
    if (kPacked || tiles_.sums.pass == Accumulator<Real>::Pass::only) {
      for (int t = 0; t < kOwnTaps; ++t) {
        if (bins[t] >= 0) ranks[t] = atomicAdd(shared_.bins + bins[t], 1);
      }
      __syncthreads();
    } else {
      rank_in_order(bins, ranks);
    }
    const int total = start_bins();
    for (int t = 0; t < kOwnTaps; ++t) {
      if (bins[t] < 0) continue;
      store_pack(shared_.entries + shared_.bins[bins[t]] + ranks[t],
                 Pack<Entry<Real>, 1>{entries[t]});
    }
    if (threadIdx.x < kStep) shared_.entries[total + threadIdx.x] = {Entry<Real>::kNone, 0};
    return total;
  }

  // Counts as the atomics do, but gives the same ranks on every run: warps go one after another,
  // and the lanes that share a bin count as one.
  __device__ __forceinline__ void rank_in_order(const int (&bins)[kOwnTaps],
                                                int (&ranks)[kOwnTaps]) const {
    const unsigned lower = (1u << threadIdx.x % kWarp) - 1;
    unsigned peers[kOwnTaps];
    for (int t = 0; t < kOwnTaps; ++t) peers[t] = __match_any_sync(kAllLanes, bins[t]);
#pragma unroll 1
    for (int warp = 0; warp < kThreads / kWarp; ++warp) {
      if (warp == threadIdx.x / kWarp) {
        for (int t = 0; t < kOwnTaps; ++t) {
          if (bins[t] >= 0 && !(peers[t] & lower)) {
            ranks[t] = atomicAdd(shared_.bins + bins[t], __popc(peers[t]));
          }
          __syncwarp();
        }
      }
      __syncthreads();
    }
    for (int t = 0; t < kOwnTaps; ++t) {
      ranks[t] = __shfl_sync(kAllLanes, ranks[t], __ffs(peers[t]) - 1) + __popc(peers[t] & lower);
    }
  }

  // Turns the bins' counts into their starts, and returns the total.
  __device__ __forceinline__ int start_bins() const {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    auto starts = load_pack<kOwnBins>(shared_.bins + threadIdx.x * kOwnBins);
    int own = 0;
    for (int& start : starts.at) start = std::exchange(own, own + start);
    int through = own;
    for (int step = 1; step < kWarp; step *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, through, step);
      if (lane >= step) through += earlier;
    }
    if (lane == kWarp - 1) shared_.warp_totals[warp] = through;
    __syncthreads();
    int before = through - own, total = 0;
    for (int w = 0; w < kThreads / kWarp; ++w) {
      total += shared_.warp_totals[w];
      if (w < warp) before += shared_.warp_totals[w];
    }
    for (int& start : starts.at) start += before;
    store_pack(shared_.bins + threadIdx.x * kOwnBins, starts);
    __syncthreads();
    return total;
  }

  // The sum of consecutive entries on one pixel.
  struct Run {
    Tag tag;
    Pack<Real, kCount> sums;
    bool complete;
  };

  __device__ __forceinline__ void walk(Index slab, int total) const {
    const int begin = threadIdx.x / kTeamLanes * kStretch, end = min(begin + kStretch, total);
    const Index channel = channel_of(slab, 0);
    if (begin >= end || channel >= layer_.channels) return;
    Run run{shared_.entries[begin].tag};
#pragma unroll 1
    for (int first = begin; first < end; first += kStep) {
      constexpr int kTogether = kPackBytes / sizeof(Entry<Real>);
      Entry<Real> entries[kStep];
      Pack<Real, kCount> upstream[kStep];
      for (int e = 0; e < kStep; e += kTogether) {
        const auto pack = load_pack<kTogether>(shared_.entries + first + e);
        for (int i = 0; i < kTogether; ++i) entries[e + i] = pack[i];
      }
      for (int e = 0; e < kStep; ++e) {
        const auto& query = shared_.upstream[entries[e].tag % kQueries];
        upstream[e] = load_pack<kCount>(query[threadIdx.x % kTeamLanes].at);
      }
      Run before[kStep];
#pragma unroll
      for (int e = 0; e < kStep; ++e) {
        run.complete = (entries[e].tag ^ run.tag) & ~Tag{kQueries - 1};
        before[e] = run;
        if (run.complete) {
          if constexpr (kPacked) add_packed(run, channel);
          for (Real& sum : run.sums.at) sum = 0;
        }
        run.tag = entries[e].tag;
        for (int i = 0; i < kCount; ++i)
          run.sums[i] = fma(entries[e].factor, upstream[e][i], run.sums[i]);
      }
      if constexpr (!kPacked) add_apart(before, channel);
    }
    run.complete = true;
    if (run.tag == Entry<Real>::kNone) return;
    if constexpr (kPacked) {
      add_packed(run, channel);
    } else {
      add_apart({run}, channel);
    }
  }

  __device__ __forceinline__ void add_packed(const Run& run, Index channel) const {
    const Index pixel = run.tag / kQueries, bytes = layer_.heads * layer_.channels * sizeof(Real);
    atomic_add(stepped(tiles_.sums.sums + first_sum_ + channel, pixel, bytes), run.sums, true);
  }

  // Several runs at once, so that exact sums wait for their bounds only once.
  template <int kRuns>
  __device__ __forceinline__ void add_apart(const Run (&runs)[kRuns], Index channel) const {
    const auto each_sum = [&](const auto& body) {
#pragma unroll
      for (int r = 0; r < kRuns; ++r) {
        if (!runs[r].complete) continue;
        const int64_t pixel = runs[r].tag / kQueries;
        const int64_t first = first_sum_ + channel + pixel * (layer_.heads * layer_.channels);
        for (int i = 0; i < kCount; ++i) {
          if (channel + i * kTeamLanes < layer_.channels) body(r, i, first + i * kTeamLanes);
        }
      }
    };
    using Pass = typename Accumulator<Real>::Pass;
    const Accumulator<Real>& to = tiles_.sums;
    if (to.pass == Pass::only) {
      each_sum([&](int r, int i, int64_t at) { to.add(at, runs[r].sums[i]); });
    } else if (to.pass == Pass::measure) {
      each_sum([&](int r, int i, int64_t at) { to.raise_bound(at, runs[r].sums[i]); });
    } else {
      unsigned bounds[kRuns][kCount] = {};
      each_sum([&](int r, int i, int64_t at) { bounds[r][i] = to.bound(at); });
      each_sum(
          [&](int r, int i, int64_t at) { to.add_exactly(at, runs[r].sums[i], bounds[r][i]); });
    }
  }

  const Tiles<Real>& tiles_;
  const Layer<Real>& layer_;
  Shared<Real>& shared_;
  Level<Real> level_;
  Index first_point_;
  bool live_;
  int64_t row_, first_sum_;
};

template <class Real, bool kPacked>
__global__ void __launch_bounds__(kThreads, kPacked             ? 4
                                            : sizeof(Real) == 4 ? 3
                                                                : 2)
    add_sorted_taps(const __grid_constant__ Tiles<Real> tiles) {
  Tile<Real, kPacked>(tiles).run();
}

// Whether the pixels of a level get so many atomics, on average, that floats would lose the fifth
// digit.
bool sums_run_long(const Attention& request) {
  constexpr int kMostAtomics = 512;
  const int64_t tiles = divide_up(request.queries, kQueries);
  return std::any_of(request.levels, request.levels + request.level_count, [&](const auto& level) {
    const double taps =
        double(request.queries) * level.points * kTaps / (level.height * level.width);
    const double runs = tiles * divide_up(level.points, kRoundPoints) + taps / kStretch;
    return std::min(taps, runs) > kMostAtomics;
  });
}

template <class Real>
void sum_into(const Context& context, const DeformAttentionBackward& request, Real* sums,
              int64_t count) {
  constexpr bool kSingle = std::is_same_v<Real, float>;
  const bool exact = request.deterministic || (kSingle && sums_run_long(request));
  const bool packed = !exact && device_of(context).hopper &&
                      request.channels % kPackCount<Real> == 0 && is_aligned(sums) &&
                      is_aligned(request.grad_output.data);
  auto* kernel = add_sorted_taps<Real, false>;
  if constexpr (kSingle) kernel = packed ? add_sorted_taps<Real, true> : kernel;

  const HeldLayer<Real> held(context, request);
  const int64_t tiles = divide_up(request.queries, kQueries);
  Grid grid{request.batch * tiles * request.heads * request.level_count, kThreads,
            sizeof(Shared<Real>)};
  grid.dependent = !exact;  // of the kernel that clears the sums
  const int64_t terms = request.queries * request.points * kTaps;
  scatter(context, sums, count, exact, terms, [&](const Accumulator<Real>& accumulator) {
    launch(
        context, kernel, grid,
        {held.layer, request.level_count, request.heads, tiles, request.grad_output, accumulator});
  });
}

}  // namespace

void value_gradient(const Context& context, const DeformAttentionBackward& request) {
  const Array& result = request.grad_value;
  const int64_t count = request.batch * request.pixels * request.heads * request.channels;
  if (result.dtype == DType::f64) return sum_into(context, request, result.as<double>(), count);
  if (result.dtype == DType::f32) return sum_into(context, request, result.as<float>(), count);
  const Workspace<float> sums(context, count);
  sum_into(context, request, sums.get(), count);
  submit(context, Copy{{sums.get(), DType::f32}, result, {1, {count}, {1}, {1}}});
}

}  // namespace pyops::cuda::attention
