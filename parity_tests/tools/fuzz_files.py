"""Fuzzes `interop.load`: any input must load or raise ValueError, quickly and in bounded memory.

    pip install atheris
    python -m parity_tests.tools.fuzz_files -max_total_time=120 -timeout=5 -rss_limit_mb=2048

An input's first byte says whether the rest is a whole file, or a pickle to put in one: a changed
pickle would otherwise never get past the zip format's checksum.
"""

import argparse
import contextlib
import io
import pathlib
import sys
import tempfile
import warnings
import zipfile

import numpy as np

from functrain import interop
from parity_tests.interop.test_files_refused import legacy, zipped

WRAPPERS = (bytes, zipped, legacy)


def seeds():
    import torch
    from safetensors.torch import save

    yield b"\0" + save({"a": torch.ones(2, 2), "b": torch.ones(1, dtype=torch.bfloat16)})
    script = io.BytesIO()
    torch.jit.save(torch.jit.script(torch.nn.Linear(1, 1)), script)
    yield b"\0" + script.getvalue()
    values = [
        shared_views(torch),
        [np.ones((2, 2)).T, np.float32(1), np.array(["a"]), np.array([None])],
        [argparse.Namespace(out=pathlib.Path("a")), {1}, frozenset({2}), b"a", 1j, range(2)],
        torch.ones(4, dtype=torch.uint16),
        torch.eye(2).to_sparse(),
        {"model": torch.nn.Sequential(torch.nn.BatchNorm1d(1))},
    ]
    for value in values:
        for protocol, is_zip in ((1, False), (2, False), (2, True), (5, True)):
            file = io.BytesIO()
            torch.save(value, file, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
            yield b"\0" + file.getvalue()
            if is_zip:
                pickled = zipfile.ZipFile(file).read("archive/data.pkl")[2:-1]
                yield from (b"\1" + pickled, b"\2" + pickled)


def shared_views(torch):
    weight = torch.nn.Parameter(torch.ones(2, 2))
    return {"weight": weight, "view": weight.data.T[1:], "on": (torch.device("cpu"), torch.half)}


def main():
    import atheris

    folder = pathlib.Path(tempfile.mkdtemp())
    corpus, path = folder / "corpus", folder / "file"
    corpus.mkdir()
    for number, seed in enumerate(seeds()):
        (corpus / str(number)).write_bytes(seed)

    def run(data):
        path.unlink(missing_ok=True)
        path.write_bytes(WRAPPERS[data[0] % len(WRAPPERS)](data[1:]) if data else b"")
        with contextlib.suppress(ValueError):
            interop.load(path, verify=len(data) % 2 == 0, max_memory=2**26)

    warnings.simplefilter("ignore")
    for name, module in list(sys.modules.items()):
        if name.startswith(("functrain.interop.files", "functrain._io.safetensors", "zipfile")):
            classes = [c for c in vars(module).values() if isinstance(c, type)]
            for owner in [module, *(c for c in classes if c.__module__ == name)]:
                for function in list(vars(owner).values()):
                    if hasattr(function, "__code__") and function.__module__ == name:
                        atheris.instrument_func(function)
    atheris.Setup([*sys.argv, str(corpus)], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
