// How the backward pass divides its work into tasks that share no destination.
//
// A *band* is a run of an image's points, a *part* a run of the batch's bands, and a *section* a
// run of slabs. A task is one part of one section. Where two tasks contribute to one gradient, each
// gets a copy of its own, and the copies are added in order. The schedule depends on the call alone
// and never on the team, and so the results do too.
#pragma once

#include "cpu/ops/deform_conv/packing.hpp"

namespace pyops::cpu::deform {

struct Schedule {
  Schedule(const DeformConvBackward& layer, const Blocking& blocking, int64_t lanes);

  int64_t sections, parts;
  int64_t bands = 1;  // in each image. If there are several, a part is a single band.
  // The elements that the call may use, besides each thread's own allowance.
  int64_t budget;

  Range slabs_of(Range some_sections) const {
    const Range all{0, slabs_};
    return {all.share(some_sections.begin, sections).begin,
            all.share(some_sections.end - 1, sections).end};
  }
  Range points_of(int64_t band) const { return Range{0, points_}.share(band, bands); }
  // The pixels that the samples of a band can touch.
  Range pixels_of(int64_t band) const;
  int64_t most_pixels() const;

  // If offset groups have several segments, each group sums its gradients in one *slot* for each
  // section that it reaches into. The slots of group g end where those of g + 1 start.
  std::vector<int64_t> first_slots;  // empty if there are none
  std::vector<int64_t> first_sections;

 private:
  void find_reach();
  void number_slots(const Blocking& blocking);

  const DeformConvBackward& layer_;
  const int64_t points_, slabs_;
  double lowest_ = 0, highest_ = 0;  // of the offsets along the outermost axis
};

}  // namespace pyops::cpu::deform
