"""The module that is made of a notebook's cells, from a real IPython shell."""

import builtins
import sys
import types
from importlib.machinery import SourceFileLoader

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import DictConfig

from toolkit.errors import ToolkitError
from toolkit.notebook.experiment import notebook_experiment
from toolkit.notebook.values import literal

TOKEN = "hf_" + "Zq8xK2vB9wLm4RtY7nPc3JdF6sHg1UeA"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    before = set(vars(builtins))
    yield InteractiveShell(ipython_dir=str(tmp_path / "ipython"), config=Config(HistoryManager={"enabled": False}))
    for name in set(vars(builtins)) - before:
        delattr(builtins, name)


def gathered(shell, cells):
    for cell in cells:
        assert shell.run_cell(cell, store_history=True).success or "1 / 0" in cell, cell
    experiment = notebook_experiment(shell, "main", DictConfig(shell.user_ns.get("config", {"source_limit_mb": 1})))
    return experiment.cells, experiment.secrets


def run_alone(files, folder):
    """Without the notebook's variables, as in a rank."""
    for name, content in files.items():
        (folder / name).write_bytes(content)
    module = types.ModuleType("toolkit_notebook")
    module.__file__ = str(folder / "toolkit_notebook.py")
    module.__loader__ = SourceFileLoader(module.__name__, module.__file__)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
        patch.setitem(sys.modules, module.__name__, module)
        exec(compile(files["toolkit_notebook.py"], module.__file__, "exec", dont_inherit=True), vars(module))
        return module.main()


CARRIED = {
    "an edited cell": ["def f(): return 1", "def main(): return f()", "def f(): return 2"],
    "an edit that was undone": [
        "def f(): return 1",
        "def f(): return 2",
        "def f(): return 1",
        "def main(): return f()",
    ],
    "an edit that failed": ["def main(): return 1", "1 / 0\ndef main(): return 2"],
    "a class's edit that failed": [
        "class A:\n    def f(self): return 1",
        "1 / 0\nclass A:\n    def f(self): return 2",
        "def main(): return A().f()",
    ],
    "a value as it is now": ["n = [1]", "n.append(2); n += [float('inf'), {3}, (4,)]", "def main(): return n"],
    "magics": [
        "%pwd\n!true\nimport math",
        "%%time\nimport os\ndef f(x): return os.fspath(x)\nclass A:\n    def g(self): return math.floor(2.5)",
        "%%capture\n%pwd\ndef h(): return 3",
        "%time k = lambda: 4",
        "def main(): return f('a'), A().g(), h(), k()",
    ],
    "imports": [
        "import os.path as p, xml.dom.minidom\nfrom math import *\nfrom collections import Counter as C, deque",
        "def main(): return p.basename('a/b'), xml.dom.minidom.Node.TEXT_NODE, floor(pi), C('aa')['a']",
    ],
    "a block": ["if True:\n    def f():\n        return '''a\n        b'''\n    def main():\n        return f()"],
    "empty lines in a text": ["def main(): return '''a" + "\n" * 6 + "b'''"],
    "large values that are one": ["a = bytes(700_000); b = [a, 1j]", "def main(): return b[0] is a"],
    "decorators": [
        "import functools\nK = 3\ndef times(f):\n    k = K\n    def inner(): return k * f()\n    return inner",
        "@times\ndef f(): return 2\n@functools.cache\ndef g(): return 5",
        "def main(): return f(), g()",
    ],
    "lambdas": ["table = {'a': lambda x: x + N, 'b': lambda x: x - N}; N = 2", "def main(): return table['b'](1)"],
    "classes without methods": [
        "import dataclasses, collections, enum\nLR = 0.1",
        "@dataclasses.dataclass\nclass C:\n    lr: float = 0.5",
        "@dataclasses.dataclass\nclass C:\n    lr: float = LR\n    class Inner: x = 1",
        "P = collections.namedtuple('P', 'x')\nclass E(enum.Enum):\n    A = 1",
        "values = C(), P(2), E.A, C.Inner()",
        "def main(): return C().lr, values[0] == C(), values[1].x, values[2] is E.A, values[3].x",
    ],
    "attributes that were set later": [
        "class C:\n    lr = 1\n    def f(self): return 1",
        "C.lr = 2\ndef g(self): return 3\nC.f = g",
        "def main(lr=C.lr): return lr, C().f()",
    ],
    "shared values": ["a = [1]; b = {'a': a}; c = a", "def main(): return b['a'] is a is c"],
    "tensors and models": [
        "import torch, numpy as np",
        "class Net(torch.nn.Linear):\n    def forward(self, x): return super().forward(x) * S",
        "S = np.float32(2); x = torch.randn(9, 2)[::2]; half = x.bfloat16(); net = Net(2, 1); w = net.weight",
        "def eval(): return net(x).tolist()",
        "def main(): return eval(), w is net.weight, w.requires_grad, half.tolist(), str(half.dtype)",
    ],
    "lazy annotations": [
        "from __future__ import annotations\nimport typing",
        "class A:\n    b: B\n    def f(self) -> A: return 1\nclass B:\n    a: A",
        "def main(): return typing.get_type_hints(A)['b'] is B",
    ],
    "placeholders": ["def main(password='none', token='something'): return password, token"],
    "builtins that IPython replaces": ["def main():\n    with open('/dev/null') as file: return file.read()"],
}


@pytest.mark.parametrize("cells", CARRIED.values(), ids=CARRIED)
def test_the_module_computes_what_the_kernel_does(shell, tmp_path, cells):
    files, _ = gathered(shell, ["unused = open('/dev/null'); unused.close()", *cells])
    assert run_alone(files, tmp_path) == shell.user_ns["main"]()
    assert b"unused" not in files["toolkit_notebook.py"]


REFUSED = {
    "lock, which f uses, cannot be copied": ["import threading; lock = threading.Lock()", "def f(): return lock"],
    "f, which main uses, cannot be copied": ["f = (x for x in 'ab')"],
    "get_ipython, which f uses, stands for a magic": ["def f():\n    %pwd"],
    "f, which main uses, was made with an earlier version of A": ["class A: x = 1", "f = A()", "class A: x = 2"],
    "f, which main uses, derives from an earlier version of A": [
        "class A: x = 1",
        "class f(A): pass",
        "class A: x = 2",
    ],
    "f, which main uses, has another value for k": ["K = 1", "def f(k=K): return k", "K = 2"],
    "f, which main uses, has another value for lr": ["class f: lr = 1", "1 / 0\nclass f: lr = 2"],
    "holds make.<locals>.inner": ["def make(k):\n    def inner(): return k\n    return inner", "f = make(2)"],
    "f, which main uses, holds f as another": ["import functools\ndef f(): pass", "f = functools.cache(f)"],
    "f, which main uses, needs f, but no cell": ["exec('def f(): pass')"],
    "each need the other first": ["f = {}\ndef add(c):\n    f['a'] = c\n    return c", "@add\nclass A: pass"],
    "f, which main uses, has 2.0 MB": ["f = bytes(2**21)"],
    "f, which main uses, holds a secret in a form": [f"KEY = '{TOKEN}'; f = [KEY.encode(), 1j]"],
    "f, which main uses, has a password too short": ["f = {'password': 'abc'}"],
}


@pytest.mark.parametrize(("message", "cells"), REFUSED.items())
def test_what_cannot_be_carried_is_refused_by_name(shell, message, cells):
    with pytest.raises(ToolkitError) as refusal:
        gathered(shell, [*cells, "def main(): return f"])
    assert message in str(refusal.value)
    assert TOKEN not in str(refusal.value)


def test_secrets_are_found_wherever_a_cell_has_them(shell, tmp_path):
    typed = [f"s3cr3t-{number}-xyzzy" for number in range(6)]
    cells = [
        f"import types\nAPI_KEY = '{typed[0]}'",
        f"client = types.SimpleNamespace(password='{typed[1]}', url='?' + API_KEY)",
        f"def f(*, api_key='{typed[2]}'):  # password: {typed[3]}\n    return dict(secret='{typed[4]}', a='{TOKEN}')",
        f"hooks = [lambda: dict(password='{typed[5]}')]",
        "def main(): return f(), vars(client), hooks[0]()",
    ]
    files, secrets = gathered(shell, cells)
    assert run_alone(files, tmp_path) == shell.user_ns["main"]()
    stored = secrets.hide_in_bytes(files["toolkit_notebook.py"]) + files["toolkit_notebook.pickle"]
    assert [each for each in (*typed, TOKEN) if each.encode() in stored] == []
    assert secrets.values["TOOLKIT_SECRET_API_KEY"] == typed[0]
    assert typed[3] not in secrets.values.values()


def test_the_ranks_get_torchs_default_dtype(shell, tmp_path):
    import torch

    try:
        files, _ = gathered(shell, ["import torch as t; t.set_default_dtype(t.double)", "def main(): return t.ones(1)"])
    finally:
        torch.set_default_dtype(torch.float32)
    try:
        assert run_alone(files, tmp_path).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_statements_that_only_have_an_effect_are_named(shell):
    def notices(*cells):
        gathered(shell, cells)
        return notebook_experiment(shell, "main", DictConfig({})).notices

    harmless = "import os, random, torch\nn = []; n.append(1); print(n); display(n); os.environ.get('A')\n%pwd"
    usual = notices(harmless, "def main(): random.seed(1)")
    assert not any("do not repeat" in each for each in usual)
    *others, named = notices(
        f"def prepare(key): pass\nif n:\n    prepare('{TOKEN}')",
        "%%time\n_ = torch.manual_seed(0)\ntorch.backends.cudnn.benchmark = False",
        "from random import seed\nseed(1); seed(2)",
    )
    assert others == list(usual)
    assert "cells: prepare(...), torch.manual_seed(...), torch.backends.cudnn.benchmark = ..., seed(...). " in named


def test_a_structured_config_brings_its_classes(shell):
    cells = ["import dataclasses, enum\nclass Kind(enum.Enum):\n    A = 1", "def main(run): pass"]
    files, _ = gathered(shell, [*cells, "@dataclasses.dataclass\nclass C:\n    kind: Kind = Kind.A\nconfig = C()"])
    assert b"class Kind(" in files["toolkit_notebook.py"].partition(b"class C:")[0] != files["toolkit_notebook.py"]


def test_equal_values_give_equal_files(shell):
    cells = ["import torch; x = torch.arange(6.0); words = {*'abcdef'}", "def main(): return x, words"]
    first, _ = gathered(shell, cells)
    assert gathered(shell, ["old = x", *cells])[0] == first


def test_a_folder_that_a_cell_added_to_the_search_path(shell, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "beside_the_notebook.py").write_text("def f(): return 7")
    cells = ["import sys; sys.path.append('lib')", "from beside_the_notebook import f\ndef main(): return f()"]
    files, _ = gathered(shell, cells)
    del sys.modules["beside_the_notebook"], sys.path_importer_cache["lib"]
    sys.path.remove("lib")
    assert run_alone(files, tmp_path) == 7
    del sys.modules["beside_the_notebook"]


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.recursive(SCALARS, lambda each: st.lists(each) | st.tuples(each) | st.dictionaries(st.text(), each)))
def test_a_literal_gives_its_value_again(value):
    assert repr(eval(literal(value))) == repr(value)
