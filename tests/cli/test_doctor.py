"""What `doctor` says of versions and cards, with mocks of torch and Lightning in their place."""

import pytest

from lightning_flodl.cli import doctor
from lightning_flodl.cli.main import parse
from lightning_flodl.core.errors import UsageError

MOCK_TORCH = """
from collections import namedtuple
from types import SimpleNamespace

__version__ = "2.13.0+cu130"
version = SimpleNamespace(cuda="13.0", hip=None)
CARDS = [("New Card", (9, 0)), ("Old Card", (6, 1))]
cuda = SimpleNamespace(
    device_count=lambda: len(CARDS),
    get_device_name=lambda card: CARDS[card if isinstance(card, int) else card.index][0],
    get_device_capability=lambda card: CARDS[card.index][1],
)

class device(namedtuple("device", "type index")):
    def __str__(self):
        return f"{self.type}:{self.index}"

def ones(size, device):
    if device.index == 1:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    return SimpleNamespace(sum=lambda: SimpleNamespace(item=lambda: size))
"""


@pytest.fixture
def checked(tmp_path, monkeypatch, capsys):
    """Returns each check's verdict and text."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "torch.py").write_text(MOCK_TORCH)

    def check(*words, lightning="2.6.1"):
        (tmp_path / "lightning.py").write_text(f"__version__ = {lightning!r}")
        try:
            doctor.run(parse(["doctor", "--bind", "127.0.0.1", "--port", "0", *words]))
        except UsageError as error:
            assert "1 check(s) failed" in str(error)
        rows = (line.removeprefix("this host").split(maxsplit=2) for line in capsys.readouterr().out.splitlines())
        return {what: (verdict, text) for what, verdict, text in rows}

    return check


def test_a_card_without_kernels_fails_with_the_build_to_install(checked):
    rows = checked()
    assert rows["cuda:0"] == ("ok", "New Card runs a kernel")
    verdict, text = rows["cuda:1"]
    assert verdict == "FAILED"
    assert "Old Card, compute capability 6.1" in text and "pip install torch==2.13.0+cu126" in text


def test_such_a_card_fails_nothing_if_it_gets_no_rank(checked):
    rows = checked("--devices", "cuda:0")
    assert "FAILED" not in [verdict for verdict, _ in rows.values()]
    assert "cannot be driven" in rows["cuda:1"][1]


def test_a_lightning_out_of_range_fails(checked):
    verdict, text = checked("--devices", "cpu", lightning="2.7.0")["versions"]
    assert verdict == "FAILED" and '"lightning>=2.6.0,<2.7"' in text
