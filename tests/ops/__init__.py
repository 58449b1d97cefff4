"""The operators' tests and benchmarks. Each operator has a folder, and a line in NAMES."""

NAMES = (
    "grid_sample",
    "warp",
    "splat",
    "deform_attention",
    "deform_conv",
    "resize",
    "upsample",
    "spline_filter",
    "max_pool",
    "max_unpool",
    "cross",
)
