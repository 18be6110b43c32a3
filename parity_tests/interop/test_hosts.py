"""A `torch.distributed.checkpoint` folder that two real processes wrote."""

import shutil
import subprocess
import sys

import pytest

pytest.importorskip("hypothesis")
torch = pytest.importorskip("torch")

from functrain import interop
from parity_tests.helpers.pages import PROCESSES
from parity_tests.helpers.ranks import running_ranks
from parity_tests.interop.test_files import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.optimized, pytest.mark.every_version]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, PROCESSES / "fsdp_rank.py", folder]
    with running_ranks([[*command, rank] for rank in "01"]) as ranks:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    return folder


def test_the_shards_of_two_ranks_are_joined_and_nested_as_they_were_saved(saved):
    assert_same(interop.load(saved / "sharded", verify=True), torch.load(saved / "whole.pt"))


def test_the_command_converts_them_without_torch(saved, tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; from functrain.cli import main; sys.exit(main())"
    )
    target = tmp_path / "joined.pt"
    subprocess.run([sys.executable, "-c", script, "convert", saved / "sharded", target], check=True)
    assert_same(torch.load(target), torch.load(saved / "whole.pt"))


def test_the_files_of_every_rank_are_needed(saved, tmp_path):
    folder = shutil.copytree(saved / "sharded", tmp_path / "copy")
    first, second = sorted(folder.glob("*.distcp"))
    first.write_bytes(first.read_bytes()[:-1])
    second.unlink()
    with pytest.raises(ValueError, match=r"__0_0.distcp is cut off.*\n  __1_0.distcp is missing"):
        interop.load(folder)
