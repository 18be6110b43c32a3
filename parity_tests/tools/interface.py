"""The public interface, a line a name. `python -m parity_tests.tools.interface` lists it anew."""

import inspect
import re
from pathlib import Path

import functrain
from functrain._core.records import Record

LISTING = Path(__file__).parents[1] / "interface.txt"
# Classes that a function makes for the user, whose constructors are private.
MADE_BY_FUNCTIONS = {
    "ConversionError",
    "ImportedRun",
    "JaxRecorder",
    "LossScale",
    "Model",
    "ModelReport",
    "Optimizer",
    "Plateau",
    "Run",
    "TorchRecorder",
    "Trainer",
    "TrainerSettings",
}


def public_objects():
    for module_name in functrain.__all__:
        module = getattr(functrain, module_name)
        if module_name in ("Run", "take_over"):  # their package is private
            yield module_name, module
        for name in getattr(module, "__all__", ()):
            yield f"{module_name}.{name}", getattr(module, name)


def signature(function):
    """Names, kinds and defaults. Annotations read differently from one version to the next."""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def members(cls):
    """What the class itself, or a parent of ours, offers."""
    ours = [vars(base) for base in cls.__mro__ if base.__module__.startswith("functrain")]
    names = {name for namespace in ours for name in namespace}
    if issubclass(cls, Record):
        names |= {*cls._arrays, *cls._settings}
    names |= {name for namespace in ours for name in namespace.get("__annotations__", ())}
    return sorted(name for name in names if not name.startswith("_"))


def lines():
    yield from (f"functrain.{name}" for name in functrain.__all__)
    for name, value in public_objects():
        yield name + ("" if value.__name__ in MADE_BY_FUNCTIONS else signature(value))
        for member in members(value) if inspect.isclass(value) else ():
            attribute = getattr(value, member, None)
            yield f"{name}.{member}" + (
                signature(attribute) if inspect.isfunction(attribute) else ""
            )


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in lines()), encoding="utf-8")
