"""From one statement for each operation to code that reads as the user's does."""

import ast
import collections
import keyword
from collections.abc import Collection, Mapping

from functrain.models._graph import TOKEN
from functrain.models._writing.trees import names_in, parsed, rewritten, unused_name

_LONGEST_INLINED = 88  # characters of the joined expression, with tokens for names
_RESERVED = {"p", "keys", "train", "i", "layer", "jax", "jnp", "np", "_", *keyword.kwlist}
_SAY_NOTHING = {"add", "sub", "mul", "div", "cat", "view", "reshape", "transpose", "permute", "to"}


def inline(
    lines: list[ast.stmt], named: Mapping[str, str], effects: Collection[str]
) -> list[ast.stmt]:
    """Write each result that is used once where it is used, unless its name says something.

    `effects` are the functions that store buffers. Lines that store or draw keep their order.
    """
    uses = collections.Counter(names_in(lines))
    definitions = collections.Counter(names_in(lines, ast.Store))
    waiting: dict[str, ast.Assign] = {}
    kept: list[ast.stmt] = []
    for line in lines:
        if isinstance(line, ast.Assign | ast.Return | ast.Expr) and not _has_lambda(line):
            for token in [name for name in names_in([line]) if name in waiting]:
                source = waiting.pop(token)
                is_whole = isinstance(line.value, ast.Name) and kept[-1] is source
                is_short = _length(line) + _length(source) <= _LONGEST_INLINED
                may_move = not _has_effect(source, effects) and not (
                    token in named and _deserves_a_name(source, line, named)
                )
                if not (is_whole or (is_short and may_move)):
                    continue
                _substitute(line, token, source.value)
                kept.remove(source)
        if _stores(line) or not set(effects).isdisjoint(names_in([line])):
            # A buffer must be read before it is stored anew.
            waiting = {t: source for t, source in waiting.items() if "p" not in names_in([source])}
        kept.append(line)
        if isinstance(line, ast.Assign) and isinstance(line.targets[0], ast.Name):
            token = line.targets[0].id
            if uses[token] == definitions[token] == 1 and TOKEN.fullmatch(token):
                waiting[token] = line
    return [rewritten(line, simpler) for line in kept]


def _deserves_a_name(source: ast.Assign, reader: ast.stmt, named: Mapping[str, str]) -> bool:
    """Not `x = x[None]` before `x = x + 1`, nor `positions = jnp.arange(n)`."""
    stored = {named.get(token) for token in names_in([source, reader], ast.Store)}
    match source.value:
        case ast.Call(ast.Attribute(ast.Name("jnp"), "arange" | "ones" | "zeros")):
            return False
        case ast.Call(ast.Attribute(_, "reshape" | "swapaxes" | "astype")) | ast.Subscript():
            return len(stored) > 1 or isinstance(reader, ast.Return)
    return True


def _length(line: ast.Assign | ast.Return | ast.Expr) -> int:
    return len(TOKEN.sub("usual_name", ast.unparse(line.value))) - 5 if line.value else 0


def _has_lambda(line: ast.stmt) -> bool:
    return any(isinstance(node, ast.Lambda) for node in ast.walk(line))


def _stores(line: ast.stmt) -> bool:
    return any(
        isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        for node in ast.walk(line)
    )


def _has_effect(line: ast.stmt, effects: Collection[str]) -> bool:
    return _stores(line) or any(name == "keys" or name in effects for name in names_in([line]))


def _substitute(line: ast.stmt, token: str, value: ast.expr) -> None:
    rewritten(line, lambda node: value if isinstance(node, ast.Name) and node.id == token else None)


def simpler(node: ast.AST) -> ast.AST | None:
    match node:
        case ast.BinOp(left, ast.Add(), ast.UnaryOp(ast.USub(), ast.Constant() as number)):
            return ast.BinOp(left, ast.Sub(), number)
        case ast.Call(
            ast.Attribute(ast.Call(ast.Attribute(_, "astype"), [first]) as inner, "astype"),
            [second],
        ):
            return inner if ast.dump(first) == ast.dump(second) else None
        case ast.BinOp(left, ast.BitAnd(), ast.Compare() as test):
            return test if ast.unparse(left) == "jnp.ones((), bool)" else None
        case ast.Subscript(ast.Subscript(array, first), second):
            return _new_axes_at_once(array, ast.unparse(first), ast.unparse(second))
    return None


def _new_axes_at_once(array: ast.expr, first: str, second: str) -> ast.expr | None:
    """`x[:, None][None]` as `x[None, :, None]`."""
    before, after = (text.strip("()").split(", ") for text in (first, second))
    if not {*before, *after} <= {":", "None"}:
        return None
    joined = [before.pop(0) if index == ":" and before else index for index in after] + before
    subscript = ast.parse(f"_[{', '.join(joined)}]", mode="eval").body
    assert isinstance(subscript, ast.Subscript)
    subscript.value = array
    return subscript


def store_at_once(lines: list[ast.stmt]) -> list[ast.stmt]:
    """`new = f(p["a"])`, and later `p["a"] = new`, as `p["a"] = f(p["a"])`."""
    uses = collections.Counter(names_in(lines))
    kept: list[ast.stmt] = []
    for line in lines:
        kept.append(line)
        match line:
            case ast.Assign([ast.Subscript() as place], ast.Name(token)) if uses[token] == 1:
                for earlier in reversed(kept[:-1]):
                    if isinstance(earlier, ast.Assign) and token in names_in([earlier], ast.Store):
                        _substitute(earlier, token, place)
                        kept.pop()
                        break
                    if _may_read(earlier, ast.unparse(place)):
                        break
    return kept


def _may_read(line: ast.stmt, place: str) -> bool:
    """Whether it uses that weight, or hands on a part of `p` that has it."""
    inner = {id(node.value) for node in ast.walk(line) if isinstance(node, ast.Subscript)}
    for node in ast.walk(line):
        if isinstance(node, ast.Name | ast.Subscript) and id(node) not in inner:
            text = ast.unparse(node).partition("[i]")[0]
            if text == place or place.startswith(f"{text}["):
                return True
    return False


class _Names:
    """A name for each token. A name is given again once its holder is no longer needed."""

    def __init__(self, lines: list[ast.stmt], wishes: Mapping[str, str]) -> None:
        self.last_use = {name: at for at, line in enumerate(lines) for name in names_in([line])}
        self._reserved = _RESERVED | {name for name in self.last_use if not TOKEN.fullmatch(name)}
        self._wishes = wishes
        self.of: dict[str, str] = {}
        self._holders: dict[str, str] = {}

    def wish(self, token: str) -> str:
        wish = self._wishes.get(token, "x")
        if not wish.isidentifier() or wish in _RESERVED:
            return "x"
        return f"{wish}_out" if wish in self._reserved else wish

    def holder(self, name: str, after: int) -> str | None:
        holder = self._holders.get(name)
        return holder if holder and self.last_use.get(holder, -1) > after else None

    def choose(self, token: str, wish: str, after: int, siblings: Collection[str] = ()) -> str:
        def is_taken(name: str) -> bool:
            is_held = self.holder(name, after) or self._holders.get(name) in siblings
            return name in self._reserved or bool(is_held)

        self._holders.pop(self.of.get(token, ""), None)
        name = self.of[token] = unused_name(wish, is_taken)
        self._holders[name] = token
        return name


def give_names(
    lines: list[ast.stmt],
    arguments: list[str],
    wishes: Mapping[str, str],
    second_names: Mapping[str, str],
) -> tuple[list[ast.stmt], list[str]]:
    """The lines and the arguments with names in place of their tokens."""
    names, second_names = _Names(lines, wishes), dict(second_names)
    parameters = [names.choose(token, names.wish(token), -1, arguments) for token in arguments]
    named: list[ast.stmt] = []
    for index, line in enumerate(lines):
        targets = [name for name in names_in([line], ast.Store) if TOKEN.fullmatch(name)]
        after = index if isinstance(line, ast.Assign | ast.With) else index - 1
        as_read = dict(names.of)
        for token in [token for token in dict.fromkeys(targets) if token not in names.of]:
            wish = names.wish(token)
            if wish in _SAY_NOTHING:
                wish = _name_of_the_next(token, lines[index + 1 :][:1], names)
            holder = names.holder(wish, after)
            if holder in second_names and isinstance(line, ast.Assign) and holder not in targets:
                second = names.choose(holder, second_names.pop(holder), index - 1)
                named += parsed(f"{second} = {wish}")
            if token in names.last_use:
                names.choose(token, wish, after, targets)
        for node in ast.walk(line):
            if isinstance(node, ast.Name) and TOKEN.fullmatch(node.id):
                node.id = as_read.get(node.id) or names.of.get(node.id, "_")
        named.append(line)
    return [line for line in named if not _is_idle(line)], parameters


def _name_of_the_next(token: str, following: list[ast.stmt], names: _Names) -> str:
    """A step towards a variable takes that variable's name."""
    targets = names_in(following, ast.Store) if token in names_in(following) else []
    wishes = [names.wish(target) for target in targets]
    return wishes[0] if len(wishes) == 1 and wishes[0] not in _SAY_NOTHING else "y"


def _is_idle(line: ast.stmt) -> bool:
    match line:
        case ast.Assign([ast.Name(target)], ast.Name(source)):
            return target == source
    return False
