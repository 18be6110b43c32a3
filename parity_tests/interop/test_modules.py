"""Modules that were saved whole, by `torch.save` or as TorchScript, give their state_dict."""

import collections

import jax
import numpy as np
import pytest

pytest.importorskip("hypothesis")
torch = pytest.importorskip("torch")

from functrain import interop
from functrain.cli import main
from functrain.interop.files import loading, saving
from parity_tests.interop.test_files import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*(placeholders|torch.jit)")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.rand(2), persistent=False)
        self.register_buffer("count", torch.tensor(3))
        self.register_buffer("unset", None)
        self.body = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.BatchNorm1d(2))
        self.again = self.body
        self.head = torch.nn.Linear(2, 2)
        self.head.weight = self.body[0].weight
        self.gain = torch.nn.Parameter(torch.rand(2), requires_grad=False)
        self.sizes = [2, 2]

    def forward(self, x):
        return self.head(self.body(x)) * self.gain + self.cache


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.pt"


def assert_is_state_dict_of(loaded, module):
    assert_same(collections.OrderedDict(loaded), module.state_dict())
    assert np.shares_memory(loaded["head.weight"], loaded["body.0.weight"])


@pytest.mark.parametrize(("is_zip", "protocol"), [(True, 2), (True, 5), (False, 2)])
def test_a_pickled_module_gives_its_state_dict(path, is_zip, protocol):
    net = Net()
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    torch.save(net, path, **options)
    with pytest.warns(UserWarning, match="Net is given as its state_dict"):
        assert_is_state_dict_of(interop.load(path), net)
    torch.save({"model": net, "others": [(net.head, 1)], "epoch": 3}, path, **options)
    loaded = interop.load(path)
    assert_is_state_dict_of(loaded["model"], net)
    assert list(loaded["others"][0][0]) == ["weight", "bias"]


def test_the_state_dict_is_an_ordinary_one_that_also_gives_the_attributes(path, capsys):
    torch.save(net := Net(), path)
    loaded = interop.load(path)
    assert loaded.placeholder.name == f"{__name__}.Net"
    assert loaded["sizes"] == [2, 2]
    assert_same(loaded["_modules"]["head"]["_parameters"]["bias"], net.head.bias)
    assert len(jax.tree.leaves(loaded)) == len(net.state_dict())
    assert main(["inspect", str(path)]) == 0
    assert "\nbody.1.running_mean " in capsys.readouterr().out
    interop.save(path, loaded)
    assert_same(torch.load(path, weights_only=True), net.state_dict())


def _ignore(*_):
    pass


def test_what_only_code_could_tell_is_said(path):
    hooked, looped = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    hooked._register_state_dict_hook(_ignore)
    looped.me = looped
    torch.save([hooked, looped], path)
    with pytest.warns(UserWarning, match="hooks of .*Linear were not run.*it contains itself"):
        assert isinstance(interop.load(path)[1], interop.Placeholder)


def test_modules_that_double_at_each_level_are_refused_before_they_are_listed(path):
    module = torch.nn.Linear(1, 1)
    for _ in range(40):
        module = torch.nn.Sequential(module, module)
    torch.save(module, path)
    with pytest.raises(ValueError, match="20,000,000 entries"):
        interop.load(path)


@pytest.mark.parametrize("traced", [False, True])
def test_torchscript_gives_the_state_dict_that_torch_gives(path, traced):
    net = Net().eval()
    del net.again
    scripted = torch.jit.trace(net, torch.ones(3, 2)) if traced else torch.jit.script(net)
    torch.jit.save(scripted, path)
    assert_is_state_dict_of(interop.load(path, verify=True), torch.jit.load(path))
    with pytest.raises(ValueError, match="written back from TorchScript"):
        saving.save_like_original(path, loading.read(path).value)


def test_the_weights_of_a_frozen_module_are_not_lost_silently(path):
    torch.jit.save(torch.jit.freeze(torch.jit.script(torch.nn.Linear(2, 2).eval())), path)
    with pytest.warns(UserWarning, match="frozen module's weights"):
        assert interop.load(path) == torch.jit.load(path).state_dict() == {}


def test_a_module_is_written_back_as_a_module_with_its_new_weights(path):
    torch.save({"model": Net()}, path)
    saved, new = loading.read(path).value, Net()
    saved["model"]["head.weight"] = np.zeros((2, 2), np.float32)
    with pytest.raises(ValueError, match="tied, but their values differ"):
        saving.save_like_original(path, saved)
    saved["model"].update({name: x.numpy().copy() for name, x in new.state_dict().items()})
    saving.save_like_original(path, saved)
    back = torch.load(path, weights_only=False)["model"]
    assert type(back) is Net
    assert_same(back.state_dict(), new.state_dict())
    assert back.head.weight is back.body[0].weight
    assert [(type(p), p.requires_grad) for p in back.parameters()] == [
        (type(p), p.requires_grad) for p in new.parameters()
    ]
