// The forward pass, and the gradients of the locations and the weights.
//
// A team of lanes takes a row, and reads each tap's channels in 16-byte packs. Before that, each of
// its lanes locates one of the row's next points and posts it in shared memory, so no point is
// located twice and no warp waits for another. A block takes neighbouring queries of one head,
// whose taps then mostly come from L1.
#include "cuda/ops/deform_attention/layer.cuh"

namespace pyops::cuda::attention {
namespace {

// Larger blocks find more of their taps in L1, but lose as much while their last warps finish.
constexpr int kTeamThreads = 128, kResidentBlocks = 8;
// With fewer, a team could not share out a point's four products.
constexpr int kFewestLanes = kTaps;

// How the rows are dealt out.
template <class Real>
struct Teams {
  Layer<Real> layer;
  const void* value;
  int64_t batch_stride, head_stride;
  IndexOf<Real> pixel_bytes;
  // A block's number, from the inside out: a group of heads, a tile of queries, and an image.
  Divisor<int32_t> groups, tiles;
  int posted_bytes;            // the shared memory of all teams
  int lane_shift, head_shift;  // the logarithms of a team's lanes, and of a group's heads
};

// A team's shared memory: the pixels of each lane's taps, a number for each, and a gap that keeps
// the teams of a warp to different banks.
template <class Real>
PYOPS_INLINE int team_bytes(int lanes) {
  return lanes * kTaps * (sizeof(IndexOf<Real>) + sizeof(Real)) + kPackBytes;
}

// One lane of a team. It takes kCount channels at a time.
template <class T, int kCount>
class Member {
  using Real = SumType<T>;
  using Index = IndexOf<Real>;
  using Bits = Word<sizeof(T) * kCount>;  // Halves stay in pairs until they are used.

 public:
  // A team past the last query repeats the first, and is not `live`.
  __device__ __forceinline__ explicit Member(const Teams<Real>& teams)
      : lanes(1 << teams.lane_shift), lane(threadIdx.x & (lanes - 1)), teams_(teams) {
    const int team = threadIdx.x >> teams.lane_shift;
    const auto [patch, group] = teams.groups.divide(blockIdx.x);
    const auto [image, tile] = teams.tiles.divide(patch);
    const int shift = teams.lane_shift + teams.head_shift;
    const Index visit = Index{tile} * (blockDim.x >> shift) + (threadIdx.x >> shift);
    const Index head = (Index{group} << teams.head_shift) + (team & ((1 << teams.head_shift) - 1));
    live = visit < teams.layer.queries;
    row = teams.layer.row_of(image, teams.layer.query_at(live ? visit : 0), head);
    head_ =
        static_cast<const T*>(teams.value) + image * teams.batch_stride + head * teams.head_stride;
    posts_ = shared_memory<char>() + team * team_bytes<Real>(lanes);
  }

  // Among those of all levels, or -1.
  __device__ __forceinline__ Pack<Index, kTaps>& pixels(int poster) const {
    return reinterpret_cast<Pack<Index, kTaps>*>(posts_)[poster];
  }
  // The taps' factors, or their products with the upstream gradient.
  __device__ __forceinline__ Pack<Real, kTaps>& numbers(int poster) const {
    return reinterpret_cast<Pack<Real, kTaps>*>(&pixels(lanes))[poster];
  }

  // Calls body(first, count, point, first_pixel, weight) for each run of points, with this lane's
  // point of it. A lane past the row's last point repeats that. The next run is on its way
  // meanwhile.
  template <class Body>
  __device__ __forceinline__ void each_run(const Body& body) const {
    const Layer<Real>& layer = teams_.layer;
    const auto fetch_point = [&](Index k) {
      return layer.given(row * layer.points + min(k, layer.points - 1));
    };
    Given<Real> next = fetch_point(lane);
    Index number = 0;
#pragma unroll 1
    for (Index first = 0; first < layer.points; first += lanes) {
      const Index k = first + lane;
      const Given<Real> given = next;
      if (first + lanes < layer.points) next = fetch_point(k + lanes);
      Level<Real> level = layer.level(number);
      while (min(k, layer.points - 1) >= level.end_point) level = layer.level(++number);
      const int count = min(Index{lanes}, layer.points - first);
      body(first, count, layer.locate(level, given), level.first_pixel, layer.weight(given));
    }
  }

  // The packs at `channel` of a post's taps. They are 0 for no pixel, or for no channel.
  __device__ __forceinline__ auto read_taps(int poster, Index channel) const {
    using Unsigned = std::make_unsigned_t<Index>;
    const Unsigned limit = channel < teams_.layer.channels ? teams_.layer.pixels : 0;
    const Bits* const first = reinterpret_cast<const Bits*>(head_ + channel);
    const auto at = load_pack<kTaps>(pixels(poster).at);
    Pack<Bits, kTaps> words{};
    for (int tap = 0; tap < kTaps; ++tap) {
      const Bits* const source = stepped(first, at[tap], teams_.pixel_bytes);
      if (Unsigned(at[tap]) < limit) words[tap] = __ldca(source);
    }
    __syncwarp();  // Or the compiler waits for some of the loads before it issues the rest.
    return words;
  }

  static __device__ __forceinline__ Pack<Real, kCount> decode(const Pack<Bits, kTaps>& words,
                                                              int tap) {
    return widen(reinterpret<Pack<T, kCount>>(words[tap]));
  }

  const int lanes, lane;
  bool live;
  int64_t row;

 private:
  const Teams<Real>& teams_;
  const T* head_;
  char* posts_;
};

// Where a thread's sums go before they grow long. Few calls need that, so it is in shared memory,
// behind the teams' own, and takes no registers.
template <class Real, int kCount>
class Spill {
 public:
  __device__ __forceinline__ explicit Spill(const Teams<Real>& teams) : teams_(teams) {}

  __device__ __forceinline__ void take(Pack<Real, kCount>& sums, bool first) const {
    for (int i = 0; i < kCount; ++i) total(i) = (first ? 0 : total(i)) + sums[i], sums[i] = 0;
  }
  __device__ __forceinline__ void give_back(Pack<Real, kCount>& sums) const {
    for (int i = 0; i < kCount; ++i) sums[i] = total(i) + sums[i];
  }

 private:
  __device__ __forceinline__ double& total(int i) const {
    char* const start = shared_memory<char>() + teams_.posted_bytes;
    return reinterpret_cast<double*>(start)[threadIdx.x * kCount + i];
  }

  const Teams<Real>& teams_;
};

// The most points whose sum needs no Spill. It is a multiple of any team's lanes.
constexpr int kShortRow = 64;

// A team takes one slab of channels, which blockIdx.y and z number, or `repeats` slabs one after
// another if it posts all the row's points at once.
template <class T, int kCount>
__global__ void __launch_bounds__(kTeamThreads, kResidentBlocks)
    sum_taps(const __grid_constant__ Teams<SumType<T>> teams, int repeats, T* output) {
  using Real = SumType<T>;
  using Index = IndexOf<Real>;
  const Layer<Real>& layer = teams.layer;
  const Member<T, kCount> me(teams);
  if (!__any_sync(kAllLanes, me.live)) return;
  const Spill<Real, kCount> spill(teams);
  Pack<Real, kCount> sums{};
  me.each_run([&](Index first, int count, const auto& point, Index first_pixel, Real weight) {
    Pack<Index, kTaps> pixels;
    Pack<Real, kTaps> factors;
    for (int tap = 0; tap < kTaps; ++tap) {
      pixels[tap] = point.counts(tap) ? first_pixel + point.pixel(tap) : -1;
      factors[tap] = point.factor(tap, weight);
    }
    __syncwarp();
    store_pack(me.pixels(me.lane).at, pixels), store_pack(me.numbers(me.lane).at, factors);
    __syncwarp();
    if (first > 0 && first % kShortRow == 0) spill.take(sums, first == kShortRow);
#pragma unroll 1
    for (int repeat = 0; repeat < repeats; ++repeat) {
      // Neighbouring teams start at different slabs, and so in different banks of L1.
      const int own = (repeat + (threadIdx.x >> teams.lane_shift)) & (repeats - 1);
      const Index slab = (Index(blockIdx.z) * gridDim.y + blockIdx.y) * repeats + own;
      const Index channel = (slab * me.lanes + me.lane) * kCount;
#pragma unroll 1
      for (int poster = 0; poster < count; ++poster) {
        const auto taps = me.read_taps(poster, channel);
        const auto posted = load_pack<kTaps>(me.numbers(poster).at);
        for (int tap = 0; tap < kTaps; ++tap) {
          const auto pixel = me.decode(taps, tap);
          for (int i = 0; i < kCount; ++i) sums[i] = fma(posted[tap], pixel[i], sums[i]);
        }
      }
      if (first + count < layer.points) return;
      if (layer.points > kShortRow) spill.give_back(sums);
      if (me.live && channel < layer.channels) {
        emit_pack(output + me.row * layer.channels + channel, narrow<T>(sums));
      }
      sums = {};
    }
  });
}

// Sums each tap's number over the team, and leaves that of tap `lane % 4` with each lane. The first
// two steps halve what a lane holds, so this takes a third of the shuffles of four plain sums.
template <class Real>
__device__ __forceinline__ Real sum_over_team(const Pack<Real, kTaps>& own, int lane, int lanes) {
  const auto trade = [&](Real low, Real high, int bit) {
    return (lane & bit ? high : low) + __shfl_xor_sync(kAllLanes, lane & bit ? low : high, bit);
  };
  Real sum = trade(trade(own[0], own[1], 1), trade(own[2], own[3], 1), 2);
#pragma unroll
  for (int bit = kTaps; bit < kWarp; bit *= 2) {
    if (bit >= lanes) break;
    sum += __shfl_xor_sync(kAllLanes, sum, bit);
  }
  return sum;
}

template <class Real>
__device__ __forceinline__ void write(const Array& array, int64_t index, Real number) {
  with_elements<Real>(array, [&]<class S>(S* data) { data[index] = narrow<S>(number); });
}

// All three numbers of a point follow from the products of its taps with the upstream gradient.
template <class T, int kCount>
__global__ void __launch_bounds__(kTeamThreads, kResidentBlocks)
    multiply_taps(const __grid_constant__ Teams<SumType<T>> teams, const T* grad_output,
                  Array grad_locations, Array grad_weights) {
  using Real = SumType<T>;
  using Index = IndexOf<Real>;
  const Layer<Real>& layer = teams.layer;
  const Member<T, kCount> me(teams);
  if (!__any_sync(kAllLanes, me.live)) return;
  const Index step = me.lanes * kCount;
  me.each_run([&](Index first, int count, const auto& point, Index first_pixel, Real weight) {
    Pack<Index, kTaps> pixels;
    for (int tap = 0; tap < kTaps; ++tap) {
      pixels[tap] = point.inside(tap) ? first_pixel + point.pixel(tap) : -1;
    }
    store_pack(me.pixels(me.lane).at, pixels);
    Pack<Real, kTaps> products;
    const Spill<Real, kTaps> spill(teams);
#pragma unroll 1
    for (Index slab = 0;; slab += step) {
      const Index channel = slab + me.lane * kCount;
      Pack<Real, kCount> upstream{};
      if (channel < layer.channels) {
        upstream = widen(fetch_pack<kCount>(grad_output + me.row * layer.channels + channel));
      }
      __syncwarp();
#pragma unroll 1
      for (int poster = 0; poster < count; ++poster) {
        const auto taps = me.read_taps(poster, channel);
        Pack<Real, kTaps> own{};
        for (int tap = 0; tap < kTaps; ++tap) {
          const auto pixel = me.decode(taps, tap);
          for (int i = 0; i < kCount; ++i) own[tap] = fma(upstream[i], pixel[i], own[tap]);
        }
        const Real sum = sum_over_team(own, me.lane, me.lanes);
        if (me.lane < kTaps) me.numbers(poster)[me.lane] = sum;
      }
      __syncwarp();
      products = load_pack<kTaps>(me.numbers(me.lane).at);
      if (slab + step >= layer.channels) {
        if (slab > 0) spill.give_back(products);
        break;
      }
      spill.take(products, slab == 0);
    }
    if (!me.live || me.lane >= count) return;
    const auto grads = point.pull_back(products.at, weight);
    const int64_t place = me.row * layer.points + first + me.lane;
    if (grad_weights) write(grad_weights, place, grads.weight);
    if (grad_locations)
      write(grad_locations, 2 * place, grads.x), write(grad_locations, 2 * place + 1, grads.y);
  });
}

// Whether every head of the value and every row of `rows` is whole, aligned packs.
bool is_in_packs(const Attention& request, const Array& rows) {
  const int64_t counts =
      request.channels | request.batch_stride | request.pixel_stride | request.head_stride;
  return counts * size_of(rows.dtype) % kPackBytes == 0 && is_aligned(request.value.data) &&
         is_aligned(rows.data);
}

// Calls action(T{}, count), with the channels that a lane takes at a time as a constant.
template <class Action>
void with_packs(const Attention& request, const Array& rows, const Action& action) {
  with_floating_type(request.value.dtype, [&]<class T>(T) {
    is_in_packs(request, rows) ? action(T{}, std::integral_constant<int, kPackCount<T>>{})
                               : action(T{}, std::integral_constant<int, 1>{});
  });
}

// The lanes of a team that shares out `items` packs or points.
int lanes_for(int64_t items) {
  return std::bit_ceil(unsigned(std::clamp<int64_t>(items, kFewestLanes, kWarp)));
}

// The arguments and the grid of a launch whose teams have `lanes` lanes.
template <class Real>
struct Deal {
  Deal(const Context& context, const Attention& request, int lanes) : held(context, request) {
    // Narrow heads go together, so that a warp uses all of a cache line, and all banks of L1.
    constexpr int kLineBytes = 128;
    const int bytes = size_of(request.value.dtype);
    int heads = 1;
    while (request.heads % (2 * heads) == 0 && 2 * heads * lanes <= kWarp &&
           2 * heads * request.channels * bytes <= kLineBytes) {
      heads *= 2;
    }
    const int threads =
        std::min<int64_t>(kTeamThreads, round_up(request.queries * heads * lanes, kWarp));
    const int64_t groups = request.heads / heads;
    const int64_t tiles = divide_up(request.queries, threads / (heads * lanes));
    teams = {.layer = held.layer,
             .value = request.value.data,
             .batch_stride = request.batch_stride,
             .head_stride = request.head_stride,
             .pixel_bytes = IndexOf<Real>(request.pixel_stride * bytes),
             .groups = groups,
             .tiles = tiles,
             .posted_bytes = threads / lanes * team_bytes<Real>(lanes),
             .lane_shift = std::countr_zero(unsigned(lanes)),
             .head_shift = std::countr_zero(unsigned(heads))};
    grid = {request.batch * tiles * groups, threads, teams.posted_bytes};
  }

  // Adds the shared memory of a Spill.
  void spill(int count) { grid.shared_bytes += grid.threads * count * sizeof(double); }

  HeldLayer<Real> held;
  Teams<Real> teams;
  Grid grid;
};

}  // namespace

void attend(const Context& context, const DeformAttention& request) {
  with_packs(request, request.output, [&]<class T, class Count>(T, Count) {
    // Lanes that have no point to locate would idle, so short rows get smaller teams.
    const int64_t packs = request.channels / Count::value;
    const int lanes = lanes_for(std::min(packs, request.points));
    const int repeats = lanes_for(packs) / lanes;
    const int64_t slabs = divide_up(packs, lanes * repeats);
    Deal<SumType<T>> deal(context, request, lanes);
    deal.grid.blocks_z = divide_up(slabs, UINT16_MAX);
    deal.grid.blocks_y = divide_up(slabs, deal.grid.blocks_z);
    if (request.points > kShortRow) deal.spill(Count::value);
    launch(context, sum_taps<T, Count::value>, deal.grid, deal.teams, repeats,
           request.output.as<T>());
  });
}

void point_gradients(const Context& context, const DeformAttentionBackward& request) {
  with_packs(request, request.grad_output, [&]<class T, class Count>(T, Count) {
    const int64_t packs = request.channels / Count::value;
    Deal<SumType<T>> deal(context, request, lanes_for(packs));
    if (packs > kWarp) deal.spill(kTaps);
    launch(context, multiply_taps<T, Count::value>, deal.grid, deal.teams,
           request.grad_output.as<T>(), request.grad_locations, request.grad_weights);
  });
}

}  // namespace pyops::cuda::attention
