#!/usr/bin/env bash
# Tests the mmdet adapter against the real library, in .venv-mmdet, which this builds if it is missing or stale.
# mmcv's compiled operators come from conda-forge, so it needs micromamba. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
env=$PWD/.venv-mmdet

conda=(python=3.11 "pytorch=2.10=cpu*" torchvision mmcv=2.2.0 mmdet=3.3.0 pip pytest)
# The rest of Vivace's dependencies. Installing Vivace itself would replace the torch that mmcv is built for.
pypi=(filelock huggingface-hub hypothesis lazy-loader msgspec platformdirs psutil rich safetensors scikit-learn simplejpeg torchmetrics tyro)

wanted="${conda[*]} ${pypi[*]}"
if [[ ! -f $env/built || $(<"$env/built") != "$wanted" ]]; then
    command -v micromamba >/dev/null || { echo "This needs micromamba: see docs/detection.md." >&2; exit 1; }
    rm -rf "$env"
    micromamba create --yes --quiet --prefix "$env" --override-channels --channel conda-forge "${conda[@]}"
    "$env/bin/python" -m pip install --quiet "${pypi[@]}"
    site=$env/lib/python3.11/site-packages
    # mmdet 3.3 works with mmcv 2.2, but its version check predates it.
    sed -i.orig "s/^mmcv_maximum_version = .*/mmcv_maximum_version = '2.3.0'/" "$site/mmdet/__init__.py"
    printf '%s\n' "$PWD" "$PWD/src" >"$site/vivace.pth"
    echo "$wanted" >"$env/built"
fi
# The file's name keeps it out of the ordinary test run.
exec "$env/bin/python" -m pytest tests/mmdet/check_adapter.py "$@"
