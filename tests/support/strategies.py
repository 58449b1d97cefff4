"""The Hypothesis strategies that several operators draw from."""

from hypothesis import strategies as st

from tests.support.accuracy import FLOATS
from tests.support.cases import subsets
from tests.support.memory import LAYOUTS


def one_of(*values):
    return st.sampled_from(values)


ranks = one_of(2, 3)
batches = one_of(1, 2, 3, 0)
channels = st.integers(1, 40)
floats = one_of("float32", *FLOATS)
layouts = one_of("contiguous", "channels_last", *LAYOUTS)


def per_axis(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


def sizes(rank, widest=40):
    return st.tuples(*[st.integers(1, 6)] * (rank - 1), st.integers(1, widest))


def needs(*names):
    return st.none() | st.sampled_from(subsets(*names))
