"""The benchmarks of cross."""

from tests.benchmarks.records import Benchmark, Workload, normal


class Cross(Workload):
    operator = "cross"
    images = ("x", "y")

    def draw(self, rng):
        return {"x": normal(rng, self.shape), "y": normal(rng, self.shape)}

    def torch_forward(self):
        import torch

        return lambda x, y: torch.linalg.cross(x, y, dim=self.options["axis"])

    @property
    def runtimes(self):
        return []


def _cross(name, shape, axis):
    return Cross(name, shape, {"axis": axis})


MAIN = [
    _cross("mesh_normals", (8_000_000, 3), -1),
    _cross("depth_normals", (8, 3, 720, 1280), 1),
]
SHAPES = [
    _cross("planar_vectors", (3, 4_000_037), 0),
    _cross("short_rows", (300_007, 3, 7), 1),
]
_main = {workload.name: workload for workload in MAIN}

RECORD = Benchmark(
    main=MAIN,
    shapes=SHAPES,
    large=[_main["mesh_normals"]],
    threads=[_main["mesh_normals"]],
    targets={
        ("cpu", "float32"): (10, 15),
        ("cuda", "float32"): (1, 1),
        ("cuda", "float16"): (1.1, 1.2),
    },
)
