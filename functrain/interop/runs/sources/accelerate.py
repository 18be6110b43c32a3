"""A folder of `Accelerator.save_state`, also with the models' subfolders that diffusers adds."""

import re

from functrain._io.files import AnyPath
from functrain.interop.runs.averages import diffusers_decay
from functrain.interop.runs.questions import Question, Questions
from functrain.interop.runs.sources.files import read_folder, weight_files
from functrain.interop.runs.torch_run import Entry, EpochLength, Fact, Headway, TorchRun

# Under FSDP with sharded state, the model and the optimizer are folders.
_STATE = re.compile(
    r"(model|pytorch_model|pytorch_model_fsdp|optimizer|scheduler|scaler|custom_checkpoint)(_\d+)?"
    r"(\.(safetensors|bin|pt|pkl))?"
)


def is_one(folder: AnyPath) -> bool:
    return (folder / "optimizer.bin").exists() or (folder / "optimizer_0").is_dir()


def state_files(folder: AnyPath) -> list[AnyPath]:
    members = []
    for member in folder.iterdir():
        is_state = member.is_file() or (member / ".metadata").exists()
        if is_state and _STATE.fullmatch(member.name):
            members.append(member)
    return sorted(members, key=lambda member: (len(member.name), member.name))  # 10 after 9


def note_skips(run: TorchRun) -> None:
    """accelerate lets a scheduler wait if the scaler did not call `step`. A fused optimizer skips
    inside its `step`, so accelerate does not see it."""
    is_prepared = any(entry.place.startswith("scheduler") for entry in run.all("scheduler"))
    if run.all("scaler") and is_prepared and run.all("optimizer"):
        is_fused = run.all("optimizer")[0].value["param_groups"][0].get("fused")
        advances = bool(is_fused) or ("averages" if run.all("average") else False)
        run.prove("accelerate, and the optimizer's fused", advance_on_skip=advances)


def read(folder: AnyPath) -> TorchRun:
    members = state_files(folder)
    for subfolder in sorted(path for path in folder.iterdir() if path.is_dir()):
        members += weight_files(subfolder)
        if subfolder.name.endswith("_ema") and (subfolder / "config.json").exists():
            members.append(subfolder / "config.json")
    run = read_folder(folder, "a folder of accelerate's save_state", members)
    for entry in run.all("weights"):
        entry.model = re.split("[./]", entry.place)[0]
    configs = {}
    for average in run.all("average"):
        config = run.entry(f"{average.key.partition('/')[0]}/config.json")
        if config is not None and "optimization_step" in config.value:
            configs[average], config.kind = config, "known"

    def average_decay(average: Entry, steps_per_epoch: EpochLength) -> Fact | None:
        config = configs.get(average)
        return None if config is None else Fact(diffusers_decay(config.value), config.place)

    def advance(headway: Headway, questions: Questions) -> None:
        for average, config in configs.items():
            if average.kind == "average":
                config.value["optimization_step"] += headway.now - headway.before

    run.average_decay, run.advance = average_decay, advance
    run.prove("accelerate", reduce="sum_over_k", autocast=True)
    run.doubts["batches_per_epoch"] = Question(
        "with the loader's length, since accelerator.accumulate closes an epoch's last window; or "
        "with None, if windows run on across epochs."
    )
    note_skips(run)
    return run
