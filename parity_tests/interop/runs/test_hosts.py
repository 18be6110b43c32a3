"""A run of two real FSDP processes crosses through torch.distributed.checkpoint."""

import sys

import pytest

torch = pytest.importorskip("torch")

from functrain import interop
from parity_tests.helpers.pages import PROCESSES
from parity_tests.helpers.ranks import running_ranks
from parity_tests.helpers.tiny_run import BATCHES, PLAIN, advanced, assert_same_end, like, loss_fn

pytestmark = [pytest.mark.slow, pytest.mark.optimized, pytest.mark.every_version]


def run_two_ranks(folder, *checkpoint):
    command = [sys.executable, PROCESSES / "fsdp_run.py", folder]
    with running_ranks([[*command, rank, *checkpoint] for rank in "01"]) as ranks:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]


def test_two_ranks_there_and_back(tmp_path):
    run_two_ranks(tmp_path)
    trainer, state = interop.import_run(tmp_path / "saved", loss_fn, like(), **PLAIN)
    state = advanced(trainer, state, BATCHES[4:8])
    interop.export_run(tmp_path / "back", trainer, state, tmp_path / "saved")
    run_two_ranks(tmp_path, tmp_path / "back")
    unbroken, resumed = (torch.load(tmp_path / f"{name}.pt") for name in ("unbroken", "resumed"))
    assert resumed["first"] == 8
    assert_same_end(unbroken["weights"], resumed["weights"])
