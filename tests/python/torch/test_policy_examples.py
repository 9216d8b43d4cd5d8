import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[3] / "examples"


def run(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [line.split() for line in capsys.readouterr().out.splitlines()]


def fates(lines, word):
    return [line[3] for line in lines if word in line]


def test_offloading_dots(monkeypatch, capsys, disk):
    lines = run("torch_offload_dots.py", monkeypatch, capsys, disk)
    assert fates(lines, "aten::addmm").count("offloaded") == 4
    assert fates(lines, "aten::gelu") == ["recomputed"] * 4


def test_offloading_names(monkeypatch, capsys, disk):
    lines = run("torch_offload_names.py", monkeypatch, capsys, disk)
    assert (fates(lines, "wide"), fates(lines, "narrow")) == (["offloaded"] * 4, ["kept"] * 4)


def test_presets(monkeypatch, capsys):
    lines = run("torch_presets.py", monkeypatch, capsys)
    sizes = [float(line[2]) for line in lines]
    assert sizes == sorted(set(sizes))
    kept = {line[0]: set(line[4:]) - {"decoder_layer_input"} for line in lines}
    assert kept["full"] == set()
    assert kept["save_qkv_proj"] == {"query_proj", "key_proj", "value_proj"}
    assert kept["minimal"] == kept["save_qkv_proj"] | {"out_proj", "mlpwi_0", "mlpwi_1"}
    assert kept["minimal_with_context"] == kept["minimal"] | {"context"}
