"""`run.batches`: the program's own, from any position, in few shapes."""

import sys

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("lightning")

from functrain import take_over
from parity_tests.helpers.pages import PROCESSES
from parity_tests.helpers.programs import distance, text_model, text_rows, text_trainer, trained
from parity_tests.helpers.ranks import running_ranks
from parity_tests.helpers.tiny_run import asked

DataLoader = torch.utils.data.DataLoader


class Rows(torch.utils.data.Dataset):
    """Each is its number, and a draw as from an augmentation."""

    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.loaded.append(index)
        return {"x": torch.tensor([index, np.random.rand()]).float(), "name": f"row {index}"}


def run_on(loader, **keywords):
    module = torch.nn.Linear(2, 1)
    facts = {"max_grad_norm": None, "accumulate": None, "dtype": None, "check": False} | keywords
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    return take_over(
        module,
        loss=lambda module, batch: module(batch["x"]).square().mean(),
        loader=loader,
        epochs=3,
        optimizer=optimizer,
        **facts,
    )


def from_step(run, step):
    return [batch["x"].tolist() for batch in run.batches(run.state._replace(step=np.int32(step)))]


def numbers(batches):
    return [[row[0] for row in batch] for batch in batches]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_seeded_loader_gives_the_original_s_order_from_any_batch(workers):
    def loader():
        generator = torch.Generator().manual_seed(3)
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        return DataLoader(Rows(), 4, shuffle=True, generator=generator, **options)

    original, own = loader(), loader()
    expected = [batch["x"][:, 0].tolist() for _ in range(3) for batch in original]
    run = run_on(own)
    whole = from_step(run, 0)
    assert numbers(whole) == expected
    assert whole[0] != whole[3]
    own.dataset.loaded.clear()
    assert from_step(run, 7) == whole[7:]  # with the same augmentation
    assert len(own.dataset.loaded) == (0 if workers else 6)


def test_an_order_that_cannot_be_reproduced_is_asked_about():
    loader = DataLoader(Rows(), 4, shuffle=True)
    assert asked(run_on, loader) == {"seed"}
    first, again, other = (from_step(run_on(loader, seed=seed), 0) for seed in (1, 1, 2))
    assert first == again != other
    assert numbers(first[:3]) != numbers(first[3:6])
    assert sorted(np.concatenate(numbers(first[:3]))) == list(range(10))


def test_a_list_a_sampler_of_two_ranks_and_windows_across_epochs():
    batches = list(DataLoader(Rows(), 4))
    run = run_on(batches, accumulate=2, batches_per_epoch=None)
    assert from_step(run, 1) == [batch["x"].tolist() for batch in (batches * 3)[2:8]]
    with pytest.raises(TypeError, match="must give its batches anew"):
        run_on(iter(batches))

    samplers = [torch.utils.data.DistributedSampler(Rows(), 2, rank) for rank in (0, 1)]
    run = run_on(DataLoader(Rows(), 3, sampler=samplers[0]))
    for sampler in samplers:
        sampler.set_epoch(2)
    first, second = map(list, samplers)
    assert numbers(from_step(run, 4)) == [first[:3] + second[:3], first[3:] + second[3:]]


@pytest.mark.slow
def test_two_hundred_lengths_compile_a_few_times_with_the_same_result(tmp_path):
    def program():
        arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
        arguments |= {"num_train_epochs": 1, "learning_rate": 1e-3, "save_strategy": "no"}
        rows = text_rows("llama", range(3, 203))
        return text_trainer("llama", tmp_path, rows=rows, **arguments)

    start, unbroken = text_model("llama").state_dict(), program()
    unbroken.train()
    run = take_over(program(), check=False)
    state, step = run.state, jax.jit(run.step)
    for batch in run.batches(state):
        state, _ = step(state, batch)
    assert step._cache_size() <= 8
    assert distance(unbroken.model.state_dict(), state.params, start) < 1e-4


def test_padding_that_would_change_the_loss_is_left_out():
    module = torch.nn.Embedding(48, 2)
    batches = [{"ids": torch.ones(2, length, dtype=torch.long)} for length in range(1, 9)]
    batches[1]["ids"][:, 0] = 2
    run = take_over(
        module,
        loss=lambda module, batch: module(batch["ids"]).square().sum(),
        loader=batches,
        epochs=1,
        optimizer=torch.optim.SGD(module.parameters(), 0.1),
        max_grad_norm=None,
        accumulate=None,
        dtype=None,
        check=False,
    )
    with pytest.warns(UserWarning, match="more padding would change this loss"):
        assert [batch["ids"].shape[1] for batch in run.batches(run.state)] == list(range(1, 9))


@pytest.mark.slow
def test_a_run_that_two_processes_began(tmp_path):
    command = [sys.executable, PROCESSES / "trainer_rank.py", tmp_path]
    with running_ranks([[*command, rank] for rank in "01"]) as ranks:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    for name in ("llama", "bert"):
        start = text_model(name).state_dict()
        program = text_trainer(name, tmp_path / "unused", per_device_train_batch_size=2)
        run = take_over(program, tmp_path / name / "checkpoint-2", check=False)
        assert len(next(iter(run.batches(run.state)))["input_ids"]) == 4
        run.verify(updates=1).assert_ok()
        assert distance(torch.load(tmp_path / f"{name}.pt"), trained(run).params, start) < 1e-4
