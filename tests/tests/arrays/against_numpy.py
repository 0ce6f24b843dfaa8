"""Runs the `ehca` that the argument names on NumPy's files, and compares its results with NumPy's."""

import functools
import subprocess
import sys

import numpy as np

RANDOM = np.random.default_rng(1)
# In ehca a NaN loses in min and max, as it does in fmin and fmax.
ARITHMETIC = {"sum": np.add, "product": np.multiply, "min": np.fmin, "max": np.fmax}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def ehca(command, arrays, options):
    """Each file gets another byte order and memory order."""
    words = [sys.argv[1], command, "--output", "out.npy", "--iterations", "1", *options]
    for rank, array in enumerate(arrays):
        dtype = array.dtype.newbyteorder("<>"[rank % 2])
        np.save(f"{rank}.npy", np.array(array, dtype=dtype, order="CF"[rank // 2 % 2]))
        words += ["--input", f"{rank}.npy"]
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
    return np.load("out.npy")


def check_reduction(dtype, name, operation, options):
    shape = (7, 41, 59)
    if dtype.kind == "f":
        arrays = [RANDOM.uniform(0.5, 2, shape).astype(dtype) for _ in range(4)]
        arrays[1][0, 0, :3] = np.nan, np.inf, 0
    else:
        limits = np.iinfo(dtype)
        arrays = [RANDOM.integers(limits.min, limits.max, shape, dtype) for _ in range(4)]
    found = ehca("allreduce", arrays, ["--op", name, *options])
    expected = functools.reduce(operation, arrays)
    assert (found.dtype, found.shape) == (dtype, shape)
    if dtype.kind == "f" and name in ("sum", "product"):
        # A ring starts each segment at another rank, so the three roundings may differ.
        np.testing.assert_allclose(found, expected, rtol=3 * np.finfo(dtype).eps)
    else:
        np.testing.assert_array_equal(found, expected)


def check_halo(dtype, site, options):
    """Three ranks along x and two along t, where x runs fastest."""
    shape = (4, 3, 2, 5, *site)
    fields = [(RANDOM.random(shape) * (1 + 2j if dtype.kind == "c" else 1)).astype(dtype) for _ in range(6)]
    found = ehca("halo", fields, ["--grid", "3x1x1x2", *options])
    assert found.dtype == dtype
    for rank, ghosts in enumerate(found):
        t, x = divmod(rank, 3)
        across = fields[(1 - t) * 3 + x]
        faces = [
            fields[t * 3 + (x - 1) % 3][:, :, :, -1],
            fields[t * 3 + (x + 1) % 3][:, :, :, 0],
            across[-1],
            across[0],
        ]
        np.testing.assert_array_equal(ghosts, np.concatenate([face.reshape(-1, *site) for face in faces]))


count = 0
for loss in ([], ["--loss", "0.01"]):
    for kind in map(np.dtype, ["i4", "u4", "i8", "u8", "f2", "f4", "f8"]):
        for word, function in (ARITHMETIC | ({} if kind.kind == "f" else BITWISE)).items():
            check_reduction(kind, word, function, loss)
            count += 1
    check_halo(np.dtype("c8"), (4, 3), loss)
    check_halo(np.dtype("f8"), (3, 2), ["--fermion", "staggered", *loss])
print(count, "reductions agree")
