"""Reads and writes files with NumPy and safetensors. Each command prints what the files in a folder hold, as JSON."""

import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

LOADS_AS = {
    "float16": "float32",
    "bfloat16": "float32",
    "int8": "int32",
    "int16": "int32",
    "uint16": "int32",
    "uint32": "int64",
    "uint64": "int64",
}


def describe(array):
    dtype = np.dtype(LOADS_AS.get(array.dtype.name, array.dtype.name))
    return {"dtype": dtype.name, "shape": array.shape, "hex": array.astype(dtype).tobytes().hex()}


def samples():
    random = np.random.default_rng(0)
    for name in ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]:
        limits = np.iinfo(name)
        yield name, random.integers(limits.min, min(limits.max, 2**63 - 1), (2, 3, 4), name, endpoint=True)
    for name in ["float16", "float32", "float64"]:
        yield name, random.normal(size=(3, 1, 5, 2)).astype(name)
    yield "bool", random.random((4, 3)) < 0.5
    yield "scalar", np.array(2.5, "float32")
    yield "empty", np.zeros((3, 0), "int32")


def write(folder):
    arrays = dict(samples())
    files = {}
    for name, array in arrays.items():
        for version in [1, 2, 3]:
            for order in "CF":
                for byte_order, label in [("<", "little"), (">", "big")]:
                    path = folder / f"{name}-{version}-{order}-{label}.npy"
                    with path.open("wb") as file:
                        stored = array.astype(array.dtype.newbyteorder(byte_order), order=order)
                        np.lib.format.write_array(file, stored, (version, 0))
                    files[path.name] = describe(array)
    for dtype in [np.float16, ml_dtypes.bfloat16]:
        every = np.arange(2**16, dtype="uint16").view(dtype)
        # Converting a NaN may change its bits, so only one of them is kept.
        arrays[f"every {every.dtype.name}"] = np.append(every[~np.isnan(every)], dtype("nan"))
    save_file(arrays, folder / "all.safetensors", {"from": "python"})
    files["all.safetensors"] = {name: describe(array) for name, array in arrays.items()}
    return files


def write_others(folder):
    """Archives, shards and files of several arrays. Those of the first two kinds each hold `arrays`."""
    arrays = dict(samples())
    arrays["fortran"] = np.asfortranarray(arrays["float64"].astype(">f8"))
    arrays["large"] = np.arange(100_000, dtype="float32")
    for name in ["x:0", "/dense/kernel", "../up", "a\\b", "重み"]:
        arrays[name] = arrays["int32"]
    expected = {name: describe(array) for name, array in arrays.items()}
    arrays["mask"] = np.array([0, 1, 2, 255], "uint8").view(bool)
    expected["mask"] = describe(np.array([False, True, True, True]))

    np.savez(folder / "stored.npz", **arrays)
    np.savez_compressed(folder / "compressed.npz", **arrays)
    np.savez(folder / "none.npz")
    np.savez(folder / "mixed.npz", np.arange(3.0), text=["a"], objects=[{}], fields=np.zeros(2, [("a", "i4", (2,))]))
    with (folder / "several.npy").open("wb") as file:
        for array in arrays.values():
            np.save(file, array)

    weight_map = {name: f"model-{i % 3 + 1:05}-of-00003.safetensors" for i, name in enumerate(arrays)}
    for shard in set(weight_map.values()):
        held = {name: arrays[name].copy("C") for name in arrays if weight_map[name] == shard}
        save_file(held, folder / shard, {"format": "np"})
    index = {"metadata": {"total_size": 12}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))
    return expected


def narrow(folder):
    """Checks the files of every bit pattern that were saved there, and writes its own."""
    every = np.arange(2**16, dtype="uint16").reshape(128, 512)
    arrays = {
        "float16": every.view(np.float16),
        "bfloat16": every.view(ml_dtypes.bfloat16),
        "int8": every.astype("int8"),
    }
    found = {}
    with safe_open(folder / "ours.safetensors", "numpy") as file:
        for name, array in arrays.items():
            loaded = [file.get_tensor(name), *(np.load(path) for path in folder.glob(f"{name}-*.npy"))]
            found[name] = [[x.dtype.name, x.astype(array.dtype).tobytes() == array.tobytes()] for x in loaded]
            np.save(folder / f"{name}.npy", np.asfortranarray(array))
    save_file(arrays, folder / "theirs.safetensors")
    np.savez_compressed(folder / "theirs.npz", **arrays)
    return found


def read(folder):
    files = {}
    for path in folder.glob("*.npy"):
        array = np.load(path)
        with path.open("rb") as file:
            version = np.lib.format.read_magic(file)[0]
        files[path.name] = {**describe(array), "version": version, "order": array.dtype.str[0], "fortran": np.isfortran(array)}
    with safe_open(folder / "all.safetensors", "numpy") as file:
        names = file.keys()
        files["all.safetensors"] = {name: describe(file.get_tensor(name)) for name in names}
        files["metadata"] = file.metadata()
    return files


COMMANDS = {"read": read, "write": write, "write_others": write_others, "narrow": narrow}
print(json.dumps(COMMANDS[sys.argv[1]](Path(sys.argv[2]))))
