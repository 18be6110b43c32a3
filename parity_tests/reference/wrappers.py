"""What a PyTorch loop does in place of each of `optim`'s wrappers. The classes nest as those do.

`grads` has a tensor for each leaf that has a gradient. On a `skipped` call no optimizer steps, and
on a `held` call no scheduler does.
"""

import torch


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def frozen(self):
        """The names for which `backward()` would give no gradient now."""
        return self.inner.frozen()

    def flush(self):
        self.inner.flush()


class Accumulate(Wrapper):
    def __init__(self, inner, every, reduce, first):
        super().__init__(inner)
        self.every, self.reduce, self.length = every, reduce, first or every
        self.window = []

    def step(self, grads, skipped, held):
        self.window.append((grads, skipped, held))
        if len(self.window) == self.length:
            self.close()

    def flush(self):
        if self.window:
            self.close()
        self.inner.flush()

    def close(self):
        calls, skipped, held = zip(*self.window, strict=True)
        sums = {}
        for grads, was_skipped in zip(calls, skipped, strict=True):
            if not was_skipped:
                for name, grad in grads.items():
                    sums[name] = sums.get(name, 0) + grad
        if self.reduce == "mean":
            sums = {name: total / len(calls) for name, total in sums.items()}
        self.inner.step(sums, any(skipped), any(held))
        self.window, self.length = [], self.every


class Clipped(Wrapper):
    def __init__(self, inner, max_norm, norm_type):
        super().__init__(inner)
        self.max_norm, self.norm_type = max_norm, norm_type

    def step(self, grads, skipped, held):
        holders = {name: torch.zeros_like(grad) for name, grad in grads.items()}
        for name, holder in holders.items():
            holder.grad = grads[name].clone()
        # torch has no infinity norm of an empty tensor.
        filled = [holder for holder in holders.values() if holder.numel()]
        torch.nn.utils.clip_grad_norm_(filled, self.max_norm, self.norm_type)
        self.inner.step({name: holder.grad for name, holder in holders.items()}, skipped, held)


class Freeze(Wrapper):
    def __init__(self, inner, names, until):
        super().__init__(inner)
        self.names, self.until, self.calls = names, until, 0

    def frozen(self):
        if self.until is None or self.calls < self.until:
            return self.inner.frozen() | self.names
        return self.inner.frozen()

    def step(self, grads, skipped, held):
        self.inner.step(grads, skipped, held)
        self.calls += 1


class Groups:
    def __init__(self, *members):
        """Each member is a pair of a group's names and its optimizer."""
        self.members = members

    def frozen(self):
        return set().union(*(inner.frozen() for _, inner in self.members))

    def step(self, grads, skipped, held):
        for names, inner in self.members:
            inner.step({name: grads[name] for name in grads if name in names}, skipped, held)

    def flush(self):
        for _, inner in self.members:
            inner.flush()


class MasterWeights(Wrapper):
    def __init__(self, build_inner, params):
        self.params, self.masters = params, {}
        for name, param in params.items():
            wide = torch.promote_types(param.dtype, torch.float32)
            self.masters[name] = torch.nn.Parameter(param.detach().to(wide, copy=True))
        super().__init__(build_inner(self.masters))

    def step(self, grads, skipped, held):
        wide = {name: grad.to(self.masters[name].dtype) for name, grad in grads.items()}
        self.inner.step(wide, skipped, held)
        self.copy_back()

    def flush(self):
        self.inner.flush()
        self.copy_back()

    @torch.no_grad()
    def copy_back(self):
        for name, master in self.masters.items():
            self.params[name].copy_(master)


class SkipNonfinite(Wrapper):
    def __init__(self, inner, advance_schedule):
        super().__init__(inner)
        self.advance_schedule = advance_schedule

    def step(self, grads, skipped, held):
        overflowed = not all(grad.isfinite().all() for grad in grads.values())
        holds = overflowed and not self.advance_schedule
        self.inner.step(grads, skipped or overflowed, held or holds)
