"""The public interface, a line a name. `python -m parity_tests.tools.interface` lists it anew."""

import ast
import inspect
import re
from pathlib import Path

import functrain

LISTING = Path(__file__).parents[1] / "interface.txt"
RELEASED = LISTING.with_name("interface_released.txt")  # the listing at the last release
# Classes that a function makes for the user, whose constructors are private.
MADE_BY_FUNCTIONS = {
    "ImportedRun",
    "JaxRecorder",
    "LossScale",
    "ModelReport",
    "Optimizer",
    "Plateau",
    "TorchRecorder",
    "Trainer",
}


def public_objects():
    for module_name in functrain.__all__:
        module = getattr(functrain, module_name)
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
    names |= {*getattr(cls, "_arrays", ()), *getattr(cls, "_settings", ())}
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


def parameters(line):
    """The positional names, each name's default or `None`, and the `*` and `**` parameters."""
    source = re.sub(r"<[^<>]*>", lambda found: repr(found[0]), line[line.index("(") :])
    arguments = ast.parse(f"def f{source}: pass").body[0].args
    positional = [argument.arg for argument in arguments.posonlyargs + arguments.args]
    defaults = dict.fromkeys(positional)
    defaults |= zip(reversed(positional), reversed(arguments.defaults), strict=False)
    defaults |= zip([a.arg for a in arguments.kwonlyargs], arguments.kw_defaults, strict=True)
    texts = {name: default and ast.unparse(default) for name, default in defaults.items()}
    return positional, texts, {kind for kind in ("vararg", "kwarg") if getattr(arguments, kind)}


def still_takes(released, today):
    """Whether each call of the `released` line means the same with the line of `today`."""
    if today is None or "(" not in released or "(" not in today:
        return released == today
    old_positional, old_defaults, old_rest = parameters(released)
    positional, defaults, rest = parameters(today)
    kept = all(
        name in defaults and old in (None, defaults[name]) for name, old in old_defaults.items()
    )
    optional = all(defaults[name] for name in defaults.keys() - old_defaults.keys())
    in_place = positional[: len(old_positional)] == old_positional
    return kept and optional and in_place and old_rest <= rest


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in lines()), encoding="utf-8")
