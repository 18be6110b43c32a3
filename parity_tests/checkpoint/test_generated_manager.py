"""Managers that share a folder, under any order of events, against what their users mean."""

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

PREFIXES = ("model_", "model_", "model_ema_")  # Of three writers. The first two share their names.
writers = st.sampled_from([0, 0, 0, 1, 1, 2])
metrics = st.sampled_from([None, math.nan, 0.0, 1.0, 2.0, 3.0])
calls = st.lists(st.tuples(metrics, st.sampled_from([False, False, True])), min_size=1, max_size=4)
picks = st.integers(0, 5)
options = st.fixed_dictionaries(
    {
        "every": st.sampled_from([1, 2, 5]),
        "keep_last": st.sampled_from([1, 1, 2, 3, None]),
        "keep_best": st.sampled_from(["min", "max", None]),
        "background": st.booleans(),
    }
)


@dataclasses.dataclass(eq=False)
class File:
    path: Path
    step: int
    weights: int  # Every state that a run reaches has a number of its own.
    metric: float | None
    options: list[dict]  # Those of each save of it.
    earlier: list["File"]
    damage: str | None = None

    def modes(self):
        return {each["keep_best"] for each in self.options} - {None}


@dataclasses.dataclass
class Run:
    prefix: str
    options: dict
    manager: checkpoint.Manager
    step: int = 0
    files: list[File] = dataclasses.field(default_factory=list)  # All on its way to `step`.


def weights_in(path):
    """The one array is the file's last bytes. Reading just those is much faster than a load."""
    return int.from_bytes(path.read_bytes()[-4:], "little")


def in_place(files):
    return [file for file in files if file.path.exists() and weights_in(file.path) == file.weights]


def whole(files):
    return [file for file in in_place(files) if not file.damage]


def best_of(files, mode):
    files = [file for file in files if file.metric is not None and mode]
    comparable = [file for file in files if mode in file.modes() or not file.modes()]
    choose = min if mode == "min" else max
    return choose(comparable or files, key=lambda file: file.metric, default=None)


def protected(files, options):
    """Of a run's `files`, those that today's options or those of their own saves ask for."""
    readable = [file for file in files if file.damage != "header"]
    sound = [file for file in files if not file.damage]
    wanted = {best_of(sound, options["keep_best"])}
    for mode in ("min", "max"):
        wanted.add(best_of([file for file in sound if mode in file.modes()], mode))
    for file in sound:
        for each in (options, *file.options):
            if file in readable[-(each["keep_last"] or len(readable)) :]:
                wanted.add(file)
    return wanted - {None}


class SharedFolder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self.temporary.name)
        self.states_reached = 0
        self.files, self.runs = [], {}

    def teardown(self):
        self.temporary.cleanup()

    @initialize(options=options, calls=calls)
    def start(self, options, calls):
        self.start_a_new_run(0, options, 0, calls)

    def restart(self, writer, options):
        manager = checkpoint.Manager(self.folder, prefix=PREFIXES[writer], **options)
        self.runs[writer] = Run(PREFIXES[writer], options, manager)
        return self.runs[writer]

    def run_of(self, writer):
        return self.runs.get(writer, self.runs[0])

    def states_anywhere(self):
        return set(map(weights_in, self.folder.rglob("*.safetensors")))

    def save(self, run, file, metric, force):
        """Calls `save`, and checks whether it saved and what became of every file."""
        states, own = self.states_anywhere(), in_place(run.files)
        saved = run.manager.save(run.step, np.int32(file.weights), metric=metric, force=force)
        run.manager.wait()

        mode = run.options["keep_best"]
        if force or run.step % run.options["every"] == 0:
            assert saved
        elif not any(each.damage for each in own):
            assert saved == (best_of([*own, file], mode) is file)
        if not saved:
            assert (self.states_anywhere(), in_place(run.files)) == (states, own)
            return

        if file not in run.files:
            run.files.append(file)
            self.files.append(file)
            own.append(file)
        wanted, kept = protected(own, run.options), set(in_place(own))
        assert wanted <= kept
        if not any(each.damage for each in own):
            assert kept == wanted
        assert states - self.states_anywhere() == {each.weights for each in set(own) - kept}

    def go_on(self, run, calls, stride=1):
        for metric, force in calls:
            self.states_reached += 1
            run.step += stride
            path = self.folder / f"{run.prefix}{run.step}.safetensors"
            finite = None if metric is None or math.isnan(metric) else metric
            file = File(path, run.step, self.states_reached, finite, [run.options], [*run.files])
            self.save(run, file, metric, force)

    @rule(writer=writers, calls=calls, stride=st.sampled_from([1, 1, 3]))
    def train(self, writer, calls, stride):
        self.go_on(self.run_of(writer), calls, stride)

    @rule(writer=writers, options=options, step=st.sampled_from([0, 0, 4, 30]), calls=calls)
    def start_a_new_run(self, writer, options, step, calls):
        run = self.restart(writer, options)
        run.step = step
        self.go_on(run, calls)

    @rule(
        writer=writers,
        options=options,
        pick=st.sampled_from([0, 0, 0, 1, 2, 3]),
        by_manager=st.booleans(),
        calls=calls,
        stride=st.sampled_from([1, 5, 20]),
    )
    def resume(self, writer, options, pick, by_manager, calls, stride):
        """From any run's checkpoint, with other settings and another cadence."""
        names = f"{PREFIXES[writer]}[0-9]*"
        files = [file for file in whole(self.files) if file.path.match(names)]
        if not files:
            return
        file = sorted(files, key=lambda file: -file.step)[pick % len(files)]
        run = self.restart(writer, options)
        if pick == 0:
            assert run.manager.latest() == file.path
        self.load(run, file, by_manager)
        run.step, run.files = file.step, [*file.earlier, file]
        self.go_on(run, calls, stride)

    @rule(
        writer=writers, pick=picks, by_manager=st.booleans(), calls=calls, goes_back=st.booleans()
    )
    def roll_back_or_look(self, writer, pick, by_manager, calls, goes_back):
        run = self.run_of(writer)
        files = [file for file in whole(run.files) if file.step < run.step - 1]
        if not files:
            return
        file = files[pick % len(files)]
        self.load(run, file, by_manager)
        if goes_back:
            run.step, run.files = file.step, [*file.earlier, file]
        self.go_on(run, calls)

    def load(self, run, file, by_manager):
        if by_manager:
            assert run.manager.load(step=file.step) == file.weights
        else:
            assert checkpoint.load(file.path) == file.weights

    @rule(writer=writers, options=options)
    def resume_and_force_the_same_state(self, writer, options):
        if writer not in self.runs or not whole(self.runs[writer].files):
            return
        file = whole(self.runs[writer].files)[-1]
        run = self.restart(writer, options)
        run.step, run.files = file.step, [*file.earlier, file]
        file.options.append(options)
        self.save(run, file, None, force=True)

    @rule(pick=picks, part=st.sampled_from(["header", "data"]))
    def damage(self, pick, part):
        """The file keeps its last bytes, by which the test knows it."""
        files = whole(self.files)
        if files:
            file = files[pick % len(files)]
            data = file.path.read_bytes()
            if part == "header":
                file.path.write_bytes(data[:50] + data[-4:])
            else:
                file.weights += 1 << 24
                file.path.write_bytes(data[:-1] + b"\1")
            file.damage = part

    @invariant()
    def latest_and_best_belong_to_the_run(self):
        for run in self.runs.values():
            files = whole(run.files)
            assert run.manager.latest() == (files[-1].path if files else None)
            if run.options["keep_best"]:
                best = best_of(files, run.options["keep_best"])
                assert run.manager.best() == (best.path if best else None)


def test_any_history_keeps_what_the_users_want(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Only slow, and tested elsewhere.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run_state_machine_as_test(SharedFolder, settings=effort(30, 150, stateful_step_count=20))
