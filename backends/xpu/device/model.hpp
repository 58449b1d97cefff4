// The cards' figures. docs/xpu.md says where they come from.
#pragma once

#include "pyops.h"
#include "runtime/portable.hpp"

namespace pyops::xpu {

inline constexpr int64_t kKiB = 1 << 10, kMiB = 1 << 20, kGiB = 1 << 30;

enum Space { kMain, kL3, kSpaces };

struct Model {
  const char* name;
  int clusters, cores_per_cluster;
  int64_t local_bytes;  // of one core
  int64_t capacity[kSpaces];
  double bytes_per_second[kSpaces];
  double int8_ops_per_second;  // of all matrix engines together
  bool deform_groups;          // whether deformable convolution may have groups or offset groups
  int deform_kernel;           // its longest kernel side

  constexpr int cores() const { return clusters * cores_per_cluster; }
};

// In the order of PYOPS_XPU_KUNLUN*. Four cores of kunlun2 share 32 KB, so each gets a quarter.
inline constexpr Model kModels[] = {
    {"kunlun1", 4, 16, 16 * kKiB, {8 * kGiB, 16 * kMiB}, {256e9, 512e9}, 128e12, false, 8},
    {"kunlun2", 8, 64, 8 * kKiB, {16 * kGiB, 64 * kMiB}, {512e9, 1200e9}, 256e12, true, 8},
};

// The integers that the matrix engine multiplies.
struct Precision {
  const char* name;
  double levels;    // what an operand's largest magnitude becomes
  double slowdown;  // against int8
  bool sums_in_float64;
};

// In the order of PYOPS_XPU_INT*.
inline constexpr Precision kPrecisions[] = {
    {"int31", (1 << 30) - 1, 16, true},
    {"int16", 32767, 4, false},
    {"int8", 127, 1, false},
};

inline constexpr double kLaunchSeconds = 2e-6;
inline constexpr double kHostBytesPerSecond = 9e9;  // the middle of a measured 5 to 13 GB/s

}  // namespace pyops::xpu
