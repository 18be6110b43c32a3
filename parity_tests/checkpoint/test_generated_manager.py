"""`Manager` under any order of events, against a plain model of what its user means."""

import dataclasses
import math
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from functrain import checkpoint
from parity_tests.helpers.generated import effort

PREFIXES = ("model_", "model_ema_")
prefixes = st.sampled_from([PREFIXES[0], *PREFIXES])
metrics = st.sampled_from([None, math.nan, 0.0, 1.0, 2.0, 3.0])
picks = st.integers(0, 5)


@dataclasses.dataclass
class File:
    weights: int  # Every state that a run reaches has a number of its own.
    metric: float | None
    damage: str | None = None


@dataclasses.dataclass
class Run:
    """Where a run stands, and the files on its way there."""

    manager: checkpoint.Manager
    step: int = 0
    weights: int = 0
    files: dict[int, File] = dataclasses.field(default_factory=dict)

    def whole(self):
        return sorted(step for step, file in self.files.items() if not file.damage)


def weights_in(path):
    """The one array is the file's last bytes. Reading just those is much faster than a load."""
    return None if path is None else int.from_bytes(path.read_bytes()[-4:], "little")


class Folder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self.temporary.name)
        self.states_reached = 0
        self.abandoned = set()
        self.runs = {}

    def teardown(self):
        self.temporary.cleanup()

    @initialize(
        every=st.integers(1, 3),
        keep_last=st.sampled_from([None, 1, 2, 3]),
        keep_best=st.sampled_from(["min", "max"]),
        background=st.booleans(),
    )
    def start(self, **options):
        self.options = options
        self.runs = {prefix: Run(self.new_manager(prefix)) for prefix in PREFIXES}

    def new_manager(self, prefix):
        return checkpoint.Manager(self.folder, prefix=prefix, **self.options)

    def path(self, prefix, step):
        return self.folder / f"{prefix}{step}.safetensors"

    def best_step(self, run):
        sign = 1 if self.options["keep_best"] == "min" else -1
        ranked = [step for step in run.whole() if run.files[step].metric is not None]
        return min(ranked, key=lambda step: sign * run.files[step].metric, default=None)

    def save(self, prefix, metric, force):
        """Calls `save`, and says whether it saved and whether it warned of setting files aside."""
        run = self.runs[prefix]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            saved = run.manager.save(run.step, np.int32(run.weights), metric=metric, force=force)
        run.manager.wait()
        assert saved == (force or run.step % self.options["every"] == 0)
        assert not any("another writer" in str(each.message) for each in caught)
        return saved, any("sets aside" in str(each.message) for each in caught)

    def record(self, prefix, metric):
        """Notes the new file, and forgets the files that the settings allow to be deleted."""
        run = self.runs[prefix]
        run.files[run.step] = File(
            run.weights, None if metric is None or math.isnan(metric) else metric
        )
        readable = sorted(step for step, file in run.files.items() if file.damage != "header")
        best = self.best_step(run)
        for step in readable[: -(self.options["keep_last"] or len(readable))]:
            is_gone = not self.path(prefix, step).exists()
            if step != best and (is_gone or not run.files[step].damage):
                del run.files[step]

    def advance(self, prefix, metric, force):
        run = self.runs[prefix]
        self.states_reached += 1
        run.step, run.weights = run.step + 1, self.states_reached
        saved, warned = self.save(prefix, metric, force)
        if saved:
            self.record(prefix, metric)
        return saved, warned

    def go_on_from(self, prefix, step, metric, force):
        """The run goes on from `step` up to its next save, which abandons all later files."""
        run = self.runs[prefix]
        later = [run.files.pop(each) for each in list(run.files) if each > step]
        self.abandoned |= {file.weights for file in later if not file.damage}
        run.step, saved = step, False
        while not saved:
            saved, warned = self.advance(prefix, metric, force)
        assert warned == bool(later)

    @rule(
        prefix=prefixes, steps=st.lists(st.tuples(metrics, st.booleans()), min_size=1, max_size=4)
    )
    def train(self, prefix, steps):
        for metric, force in steps:
            _, warned = self.advance(prefix, metric, force)
            assert not warned

    @rule(prefix=prefixes, metric=metrics, restart=st.booleans())
    def force_this_step(self, prefix, metric, restart):
        run = self.runs[prefix]
        if restart:
            run.manager = self.new_manager(prefix)
        old = run.files.get(run.step)
        if old and old.damage:
            return
        self.save(prefix, metric, force=True)
        self.record(prefix, old.metric if old and metric is None else metric)

    @rule(prefix=prefixes, pick=picks, metric=metrics, force=st.booleans(), way=st.integers(0, 2))
    def resume_or_roll_back(self, prefix, pick, metric, force, way):
        run = self.runs[prefix]
        if not run.whole():
            return
        step = run.whole()[-1 - pick % len(run.whole())]
        if way == 0:
            run.manager = self.new_manager(prefix)
        if way == 1:
            assert run.manager.load(step=step) == run.files[step].weights
        self.go_on_from(prefix, step, metric, force and way != 2)

    @rule(prefix=prefixes, metric=metrics)
    def start_a_new_run(self, prefix, metric):
        self.runs[prefix].manager = self.new_manager(prefix)
        self.go_on_from(prefix, 0, metric, force=False)

    @rule(prefix=prefixes, pick=picks, part=st.sampled_from(["header", "data"]))
    def damage(self, prefix, pick, part):
        run = self.runs[prefix]
        if run.whole():
            step = run.whole()[pick % len(run.whole())]
            whole = self.path(prefix, step).read_bytes()
            damaged = whole[:50] if part == "header" else whole[:-1] + b"!"
            self.path(prefix, step).write_bytes(damaged)
            run.files[step].damage = part

    @invariant()
    def latest_and_best_are_what_the_user_means(self):
        for prefix, run in self.runs.items():
            weights = {step: file.weights for step, file in run.files.items()}
            newest = weights.get(max(run.whole(), default=None))
            latest = run.manager.latest()
            assert weights_in(latest) == newest
            assert weights_in(run.manager.best()) == weights.get(self.best_step(run))
            if run.files:
                assert checkpoint.latest(self.folder, prefix) == latest

    @invariant()
    def the_folder_has_the_wanted_files_and_no_others(self):
        expected = set()
        for prefix, run in self.runs.items():
            expected |= {self.path(prefix, step) for step in run.files}
            for step in run.whole():
                assert weights_in(self.path(prefix, step)) == run.files[step].weights
        assert set(self.folder.glob("*.*")) == expected

    @invariant()
    def no_abandoned_file_is_lost(self):
        files = self.folder.glob("set_aside/*/*")
        assert self.abandoned <= set(map(weights_in, files))


def test_any_history_keeps_what_the_user_wants(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Only slow, and tested elsewhere.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run_state_machine_as_test(Folder, settings=effort(20, 100, stateful_step_count=20))
