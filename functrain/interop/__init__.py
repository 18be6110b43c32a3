"""PyTorch's files and objects: a run handed from PyTorch to JAX, and back.

Everything here takes torch tensors or numpy arrays and returns numpy arrays, so it works without
torch. `to_torch` makes tensors of a result.
"""

from functrain._mapping.layouts import Layout
from functrain.interop._averages import export_ema, import_ema
from functrain.interop._export_optimizer import export_optimizer_state
from functrain.interop._export_scheduler import export_scheduler_state
from functrain.interop._import_optimizer import import_optimizer_state
from functrain.interop._loss_scale import export_loss_scale, import_loss_scale
from functrain.interop._plateau import export_plateau, import_plateau
from functrain.interop._tensors import to_torch
from functrain.interop._weights import (
    export_flat,
    export_weights,
    import_flat,
    import_partial,
    import_weights,
    resolve_mapping,
)
from functrain.interop.files.loading import load
from functrain.interop.files.placeholder import Placeholder
from functrain.interop.files.saving import save
from functrain.interop.runs.exporting import export_run
from functrain.interop.runs.importing import ImportedRun, import_run
from functrain.interop.runs.questions import MissingFacts
from functrain.interop.runs.saved_schedules import SavedSchedule, read_schedules
from functrain.interop.runs.source import trainer_source

__all__ = [
    "ImportedRun",
    "Layout",
    "MissingFacts",
    "Placeholder",
    "SavedSchedule",
    "export_ema",
    "export_flat",
    "export_loss_scale",
    "export_optimizer_state",
    "export_plateau",
    "export_run",
    "export_scheduler_state",
    "export_weights",
    "import_ema",
    "import_flat",
    "import_loss_scale",
    "import_optimizer_state",
    "import_partial",
    "import_plateau",
    "import_run",
    "import_weights",
    "load",
    "read_schedules",
    "resolve_mapping",
    "save",
    "to_torch",
    "trainer_source",
]
