#!/bin/bash
# Installs the last commit from a wheel, from an sdist and from git, each in a new environment outside the checkout.
# In each, the CLI must work with neither torch nor jax, and then, with torch, the README's first example and lowtide-esm.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# pip builds under TMPDIR. With paths relative to it, ccache, if CMake is set to use it, compiles each file only once.
export TMPDIR=$work CCACHE_BASEDIR=$work LOWTIDE_CACHE_DIR=$work/cache
unset PYTHONPATH

fail() {
  echo "check-installs: $*" >&2
  exit 1
}

site_packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

build_packages() {
  git clone -q "$checkout" source
  touch source/stray.txt source/python/lowtide/stray.pyc
  "${PYTHON:-python3}" -m venv tools
  tools/bin/pip install -q build
  tools/bin/python -m build --sdist --wheel --outdir dist source >build.log 2>&1 || fail "$(tail -n 40 build.log)"
  diff <({ git -C source ls-files -- ':!.ci' ':!.github' && echo PKG-INFO; } | sort) \
    <(tar -tzf dist/*.tar.gz | cut -d / -f 2- | sort) || fail "the sdist lacks the files marked <, or has those marked >"
}

check_without_frameworks() {
  local bin=$1/bin
  "$bin/python" - <<'END'
import importlib.util
import lowtide.policies

assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("jax")
assert lowtide.policies.preset("full") == lowtide.policies.nothing_saveable
END
  [ "$("$bin/lowtide" --version)" = "$("$bin/pip" show lowtide | sed -n 's/^Version: //p')" ] ||
    fail "CMakeLists.txt and pyproject.toml give different versions"
  local graph=source/tests/graph/samples/graph_v1.json
  "$bin/lowtide" plan $graph --budget 1MiB --output "$1/plan.json"
  "$bin/lowtide" check $graph "$1/plan.json" --budget 1MiB
  "$bin/lowtide" report $graph "$1/plan.json" --output "$1/report.html"
  "$bin/lowtide" inspect source/tests/python/export/sample_v1
  "$bin/lowtide" flags --platform cuda --xla_gpu_autotune_level=0
  [[ $("$bin/lowtide-esm" --version 2>&1) == *"needs PyTorch"* ]] || fail "lowtide-esm does not say that it needs torch"
}

# torch takes gigabytes, so only the wheel's environment installs the extra. The others look there after their own folder.
add_torch() {
  if [ "$1" != wheel ]; then
    site_packages wheel >"$(site_packages "$1")/torch.pth"
    ln -s "$work"/wheel/bin/{cmake,ninja} "$1/bin"
  elif command -v uv >/dev/null; then
    uv pip install -q --python wheel/bin/python "$(echo dist/*.whl)[torch]"
  else
    wheel/bin/pip install -q "$(echo dist/*.whl)[torch]"
  fi
}

check_with_torch() {
  local bin=$1/bin
  "$bin/python" - <<'END'
import copy, pathlib, re, sys
import torch
import lowtide

assert lowtide.__file__.startswith(sys.prefix), lowtide.__file__
model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0) for _ in range(2)))
plain, x = copy.deepcopy(model), torch.randn(16, 4, 32)
exec(re.search(r"```python\n(.*?)```", pathlib.Path("source/README.md").read_text(), re.DOTALL)[1])
for each in (model, plain):
    each(x).square().mean().backward()
assert budget.report().steps == 1 and budget.report().kept_bytes > 0
assert all(ours.grad.equal(theirs.grad) for ours, theirs in zip(model.parameters(), plain.parameters()))
END
  local sample=source/tests/esm/sample
  "$bin/lowtide-esm" finetune --model $sample/run --data $sample/data.fasta --out "$1/tuned" --task mlm --steps 2
  "$bin/lowtide-esm" predict --model "$1/tuned" --data $sample/data.fasta >"$1/predictions.tsv"
  [ "$(wc -l <"$1/predictions.tsv")" -gt 1 ] || fail "lowtide-esm predicted nothing"
}

check() {
  echo "Installing from the $1"
  "${PYTHON:-python3}" -m venv "$1"
  "$1/bin/pip" install -q --no-cache-dir "$2"
  check_without_frameworks "$1" >/dev/null
  add_torch "$1"
  check_with_torch "$1"
  echo "ok: $1"
}

build_packages
check wheel dist/*.whl
check sdist dist/*.tar.gz
check repository "git+file://$work/source"
