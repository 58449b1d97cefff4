#include "cpu/ops/deform_conv/packing.hpp"

namespace pyops::cpu::deform {
namespace {

// Calls visit(offset, done, count) for each run of a region's pixels that are evenly spaced.
template <class Visit>
void for_each_run(const Image& image, const Region& region, const Visit& visit) {
  const int64_t width = image.size[0], height = image.size[1];
  const bool flat = (height == 1 || image.stride[1] == width * image.stride[0]) &&
                    (image.size[2] == 1 || image.stride[2] == width * height * image.stride[0]);
  const int64_t base =
      region.image * image.batch_stride + region.channels.begin * image.channel_stride;
  if (flat) return visit(base + region.pixels.begin * image.stride[0], 0, region.pixels.size());
  for (int64_t done = 0; done < region.pixels.size();) {
    const int64_t pixel = region.pixels.begin + done, x = pixel % width, row = pixel / width;
    const int64_t count = std::min(width - x, region.pixels.size() - done);
    visit(base + x * image.stride[0] + row % height * image.stride[1] +
              row / height * image.stride[2],
          done, count);
    done += count;
  }
}

// Calls visit(offset, packed, width) for each block of `width` channels by all taps that is
// contiguous in the weight. `packed` is where it goes among the packed rows.
template <class T, class Visit>
void for_each_weight_block(const DeformLayer& layer, const Blocking& blocking, const Slab& slab,
                           Range filters, T* rows, const Visit& visit) {
  const int64_t per_group = blocking.group_channels, taps = layer.taps();
  for (int64_t f = filters.begin; f < filters.end; ++f, rows += slab.pitch) {
    int64_t group = slab.channel / per_group;
    for (const Segment& segment : slab.segments) {
      for (int64_t done = 0; done < segment.width;) {
        group += segment.channel + done == (group + 1) * per_group;
        const int64_t channel = segment.channel + done - group * per_group;
        const int64_t width = std::min(segment.width - done, per_group - channel);
        visit(((group * blocking.group_filters + f) * per_group + channel) * taps,
              Matrix<T>{rows + segment.column + done, 1, segment.tap_stride}, width);
        done += width;
      }
    }
  }
}

// With an offset group for each channel, a block is a few taps, which are not worth a call.
template <class From, class To>
PYOPS_INLINE void copy_block(Matrix<const From> source, Matrix<To> destination, int64_t width,
                             int64_t taps) {
  if (width > 1) return copy_matrix(source, destination, width, taps);
  for (int64_t tap = 0; tap < taps; ++tap) {
    *destination.at(0, tap) = widen(*source.at(0, tap));
    asm("");  // Too few to vectorise.
  }
}

}  // namespace

template <class T>
void read_region(const Image& image, const Region& region, Matrix<T> values) {
  with_storage<T>(image.dtype, [&]<class S>(S) {
    for_each_run(image, region, [&](int64_t offset, int64_t done, int64_t count) {
      copy_matrix<S, T>({image.as<S>() + offset, image.stride[0], image.channel_stride},
                        values.from(done, 0), count, region.channels.size());
    });
  });
}

template <class T>
void write_region(const Image& image, const Region& region, Matrix<const T> values) {
  with_storage<T>(image.dtype, [&]<class S>(S) {
    for_each_run(image, region, [&](int64_t offset, int64_t done, int64_t count) {
      copy_matrix<T, S>(values.from(done, 0),
                        {image.as<S>() + offset, image.stride[0], image.channel_stride}, count,
                        region.channels.size());
    });
  });
}

template <class T>
void read_rows(const Rows& rows, Matrix<T> values) {
  constexpr int kWidest = kLanes<float>;
  for (int64_t r = 0; rows.points % kWidest && r < rows.rows; ++r) {
    std::fill_n(values.at(r, rows.points - rows.points % kWidest), kWidest, T(0));
  }
  with_element(rows.array, rows.first, [&]<class S>(const S* first) {
    copy_rows<S, T>({first, rows.stride}, values, rows.rows, rows.points);
  });
}

template <class T>
void write_rows(const Rows& rows, Matrix<const T> values) {
  with_element(rows.array, rows.first, [&]<class S>(S* first) {
    copy_rows<T, S>(values, {first, rows.stride}, rows.rows, rows.points);
  });
}

template <class T>
void pack_planes(const Image& input, int64_t image, const Slab& slab, Range pixels,
                 const PackedPlanes<T>& planes) {
  for (const Segment& segment : slab.segments) {
    T* values = planes.at(segment, pixels.begin);
    if (pixels.begin == planes.pixels.begin) std::fill_n(planes.of(segment), segment.pitch, T(0));
    if (segment.width < segment.pitch) std::fill_n(values, pixels.size() * segment.pitch, T(0));
    read_region<T>(input, {image, segment.channels(), pixels}, {values, segment.pitch});
  }
}

template <class T>
void pack_weights(const DeformLayer& layer, const Blocking& blocking, const Slab& slab,
                  Range filters, T* packed) {
  const int64_t taps = layer.taps();
  std::fill_n(packed, filters.size() * slab.pitch, T(0));
  with_storage<T>(layer.weight.dtype, [&]<class S>(S) {
    for_each_weight_block(layer, blocking, slab, filters, packed,
                          [&](int64_t offset, Matrix<T> block, int64_t width) {
                            const Matrix<const S> given{layer.weight.as<S>() + offset, taps};
                            copy_block(given, block, width, taps);
                          });
  });
}

template <class T>
void unpack_weights(const DeformLayer& layer, const Blocking& blocking, const Slab& slab,
                    const T* packed, T* weights) {
  const int64_t taps = layer.taps();
  for_each_weight_block(layer, blocking, slab, {0, blocking.group_filters}, packed,
                        [&](int64_t offset, Matrix<const T> block, int64_t width) {
                          copy_block(block, Matrix<T>{weights + offset, taps}, width, taps);
                        });
}

template void read_region(const Image&, const Region&, Matrix<float>);
template void read_region(const Image&, const Region&, Matrix<double>);
template void write_region(const Image&, const Region&, Matrix<const float>);
template void write_region(const Image&, const Region&, Matrix<const double>);
template void read_rows(const Rows&, Matrix<float>);
template void read_rows(const Rows&, Matrix<double>);
template void write_rows(const Rows&, Matrix<const float>);
template void write_rows(const Rows&, Matrix<const double>);
template void pack_planes(const Image&, int64_t, const Slab&, Range, const PackedPlanes<float>&);
template void pack_planes(const Image&, int64_t, const Slab&, Range, const PackedPlanes<double>&);
template void pack_weights(const DeformLayer&, const Blocking&, const Slab&, Range, float*);
template void pack_weights(const DeformLayer&, const Blocking&, const Slab&, Range, double*);
template void unpack_weights(const DeformLayer&, const Blocking&, const Slab&, const float*,
                             float*);
template void unpack_weights(const DeformLayer&, const Blocking&, const Slab&, const double*,
                             double*);

}  // namespace pyops::cpu::deform
