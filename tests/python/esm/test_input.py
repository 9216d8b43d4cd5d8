import gzip
import shutil

import pytest


def test_a_messy_file_gives_the_clean_files_table(esm, model_dir, fasta, tmp_path):
    lines = [
        line if line[0] == ">" else f"; a note\n{' '.join(line.lower())}*\n" for line in fasta.read_text().splitlines()
    ]
    messy = ("\ufeff" + "\n".join(lines)).replace("\n", "\r\n").encode()
    (tmp_path / "messy.fa.gz").write_bytes(gzip.compress(messy[:100]) + gzip.compress(messy[100:]))
    result = esm("predict", model=model_dir, data=tmp_path / "messy.fa.gz")
    assert result.stdout == esm("predict", model=model_dir, data=fasta).stdout
    assert "8 trailing stops" in result.stderr and "197 lower-case residues" in result.stderr


def test_a_cut_off_gzip_file_is_refused(esm, model_dir, fasta, tmp_path):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(fasta.read_bytes())[:-20])
    result = esm("predict", model=model_dir, data=tmp_path / "cut.gz", status=2)
    assert result.stdout == "" and "cut.gz" in result.stderr


def test_headers_stay_data(esm, model_dir, tmp_path):
    (tmp_path / "a.fa").write_text(">=1+1\tx\nMKV\n>../../a b/c\nMKW\n>../../a\nMKY\n")
    table = esm.table(model=model_dir, data=tmp_path / "a.fa")
    assert [row[0] for row in table] == ["id", "'=1+1", "../../a", "../../a#2"]
    assert {len(row) for row in table} == {2}


def test_embed_does_not_replace_its_inputs(esm, model_dir, fasta):
    for out in (fasta, model_dir / "model.safetensors"):
        assert "would be lost" in esm("embed", model=model_dir, data=fasta, out=out, status=2).stderr


def test_a_cut_off_model_is_refused_by_name(esm, model_dir, fasta, tmp_path):
    weights = shutil.copytree(model_dir, tmp_path / "m") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert f"{weights}: is cut off" in esm("predict", model=tmp_path / "m", data=fasta, status=2).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "facebook/esm2_t6_8M_UR50D"}, "hf download facebook/esm2_t6_8M_UR50D"),
        ({"task": "regression"}, "--label-field"),
        ({"task": "regression", "label_key": "TARGET"}, "line 1: the label 'a' of record 'r0|x|0.0'"),
        ({"task": "classification", "label_field": 2}, "two classes"),
        ({"lr": "nan"}, "--learning-rate"),
        ({"steps": -1}, "--steps"),
        ({"budget": "lots"}, "--budget"),
        ({"policy": "minimall"}, "minimal"),
        ({"policy": "minimal_offloaded"}, "--offload-dir"),
        ({"freeze_layers": 3}, "only 2 layers"),
        ({"device": "tpu"}, "cuda:N"),
    ],
)
def test_bad_options_are_explained(esm, run, options, message):
    assert message in esm("finetune", **run | options, status=2).stderr
    assert not run["out"].exists()


def test_help_lists_the_options(esm):
    assert "--batch-tokens N=4096" in esm("finetune", "--help").stdout
