"""What the cases of all operators share."""

import dataclasses
import functools
import itertools
import zlib

import numpy as np

from tests.support.reference import is_integer

BOTH = (False, True)
PACKINGS = ("contiguous", "channels_last")
TEAMS = (2, 3, 7)
# Around the vector widths (4, 8, 16), the warp (32) and the tiles that are built from them.
CHANNELS = (1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 64, 65, 96, 130)
# Every remainder of two of the widest vectors, and the ends of longer unrolled loops.
TAILS = (*range(1, 35), 47, 48, 49, 63, 64, 65, 127, 128, 129)
HOSTILE = (np.nan, np.inf, -np.inf, 1e30, -1e30, 3e38, -3e38, 2.0**31, -(2.0**31), 2.0**32, 2.0**63)


class Case:
    """A frozen dataclass that describes a forward call and its backward call.

    The data is random, and seeded by the fields. A failure prints the case, and
    ``case.check(backend)`` repeats it.
    """

    def build(self, rng):
        """Return the case's calls, forward first."""
        raise NotImplementedError

    @property
    def seed(self):
        return zlib.crc32(repr(self).encode())

    def calls(self):
        return _calls(self)

    def check(self, backend):
        for call in self.calls():
            try:
                call.check(backend, threads=TEAMS[self.seed % len(TEAMS)])
            except Exception as error:
                raise AssertionError(f"{self}\n{type(error).__name__}: {error}") from error

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def vary(self, **choices):
        """Return a case for every combination of the choices."""
        combinations = itertools.product(*choices.values())
        return [self.but(**dict(zip(choices, values, strict=True))) for values in combinations]


# Large enough for the longest row, which is all that consecutive backends share.
@functools.lru_cache(maxsize=200)
def _calls(case):
    return case.build(np.random.default_rng(case.seed))


def rotate(cases, **choices):
    """Deal the choices out over the cases, for variety without a longer list.

    The deal is shuffled, so that it cannot fall in step with the loops that made the list.
    """
    rng = np.random.default_rng(len(cases))
    hands = {
        name: [values[i % len(values)] for i in rng.permutation(len(cases))]
        for name, values in choices.items()
    }
    return [
        case.but(**{name: hand[i] for name, hand in hands.items()}) for i, case in enumerate(cases)
    ]


def subsets(*names):
    """Return every subset of `names` that is not empty."""
    return [s for n in range(1, len(names) + 1) for s in itertools.combinations(names, n)]


def cast(values, dtype):
    """Round to `dtype`. What is too large for it becomes infinite."""
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtype)


def noise(rng, shape, dtype):
    """Return standard normal numbers, or integers from the type's whole range."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if is_integer(dtype):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if np.dtype(dtype).kind == "c":
        return cast(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), dtype)
    return cast(rng.standard_normal(shape), dtype)


def sprinkle(rng, array, values, share):
    """Replace about `share` of the array's elements by random picks from `values`."""
    return np.where(rng.random(array.shape) < share, rng.choice(values, array.shape), array)


def near(position, step, margin):
    """Tell where `position` lies within `margin` of a whole number plus `step`."""
    with np.errstate(invalid="ignore"):
        return np.abs(position - step - np.rint(position - step)) <= margin
