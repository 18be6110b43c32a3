"""A folder of `Accelerator.save_state`, also with the models' subfolders that diffusers adds."""

import re
from collections.abc import Callable
from pathlib import Path

from functrain.interop.runs.averages import diffusers_decay
from functrain.interop.runs.folders import FolderRun, weight_files
from functrain.interop.runs.parts import Found
from functrain.interop.runs.report import Fact
from functrain.interop.runs.saved_run import Progress

_STATE_FILE = re.compile(
    r"(model|pytorch_model|optimizer|scheduler|scaler|custom_checkpoint)(_\d+)?"
    r"\.(safetensors|bin|pt|pkl)"
)


class AccelerateRun(FolderRun):
    description = "a folder of accelerate's save_state"

    def __init__(self, path: Path) -> None:
        files = [file for file in path.iterdir() if _STATE_FILE.fullmatch(file.name)]
        files.sort(key=lambda file: (len(file.name), file.name))  # so that 10 comes after 9
        for subfolder in sorted(filter(Path.is_dir, path.iterdir())):
            files += weight_files(subfolder)
            if subfolder.name.endswith("_ema") and (subfolder / "config.json").exists():
                files.append(subfolder / "config.json")
        super().__init__(path, files)

    @classmethod
    def is_one(cls, folder: Path) -> bool:
        return (folder / "optimizer.bin").exists()

    def find_models(self) -> list[tuple[str, Found]]:
        every = [found for found in self.parts if found.kind == "weights"]
        names = [re.split("[./]", found.key)[0] for found in every]
        prefixes = [f"{name}." if len(set(names)) > 1 else "" for name in names]
        return list(zip(prefixes, every, strict=True))

    def trainer_options(self) -> dict[str, Fact]:
        if not (self.scalers and self.schedulers):
            return {}
        return {"advance_on_skip": Fact(False, "accelerate, whose schedulers wait on a skip")}

    def average_decay(self, average: Found, steps_per_epoch: Callable[[], int]) -> Fact | None:
        config = self._config_of(average)
        return None if config is None else Fact(diffusers_decay(config.value), config.place)

    def advance(self, progress: Progress) -> None:
        super().advance(progress)
        for config in filter(None, map(self._config_of, self.averages)):
            config.value["optimization_step"] += progress.now - progress.before

    def _config_of(self, average: Found) -> Found | None:
        name = f"{average.key.partition('/')[0]}/config.json"
        return self.entry([name], lambda config: "optimization_step" in config)
