#!/usr/bin/env bash
# Builds Horovod against the torch of a Python environment and installs it there.
#
#   infra/build_horovod.sh [PYTHON]
#
# The release on PyPI requests C++14, which current torch headers reject, so its source is
# patched. The wheel is cached by Python and torch version. With a CUDA toolkit, set
# HOROVOD_GPU_OPERATIONS=NCCL; otherwise a GPU's gradients are summed through the host.
set -euo pipefail

python=${1:-python3}
version=0.28.1

is_built='import os, horovod.torch as h
assert h.gloo_built() and (h.nccl_built() or os.environ.get("HOROVOD_GPU_OPERATIONS") != "NCCL")'
if "$python" -c "$is_built" 2>/dev/null; then
  exit 0
fi
for tool in c++ cmake make; do
  if ! command -v "$tool" >/dev/null; then
    echo "Horovod is built from source and needs '$tool'. On Debian or Ubuntu: apt-get install build-essential cmake" >&2
    exit 1
  fi
done

tag=$("$python" -c 'import sys, torch; print(f"{sys.implementation.cache_tag}-torch{torch.__version__}")')
wheels=${XDG_CACHE_HOME:-$HOME/.cache}/efficare/horovod-$version-$tag${HOROVOD_GPU_OPERATIONS:+-$HOROVOD_GPU_OPERATIONS}

if ! compgen -G "$wheels/horovod-*.whl" >/dev/null; then
  echo "Building Horovod $version; this takes a few minutes, once."
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  export HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1
  export HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1
  export CMAKE_POLICY_VERSION_MINIMUM=3.5       # cmake 4 rejects Gloo's declared minimum
  export CXXFLAGS="${CXXFLAGS:-} -include cstdint -include stdexcept"  # gcc 13 dropped these implicit includes
  MAKEFLAGS=-j$(getconf _NPROCESSORS_ONLN)
  export MAKEFLAGS
  "$python" -m pip install --quiet wheel setuptools packaging
  "$python" -m pip download --quiet --no-deps --no-build-isolation --dest "$work" "horovod==$version"
  tar -xzf "$work/horovod-$version.tar.gz" -C "$work"
  source_dir=$work/horovod-$version
  sed -i.orig -E 's/CMAKE_CXX_STANDARD [0-9]+/CMAKE_CXX_STANDARD 20/' \
    "$source_dir/CMakeLists.txt" "$source_dir/horovod/torch/CMakeLists.txt"
  if [[ -z ${HOROVOD_GPU_OPERATIONS:-} ]]; then
    # Horovod would mistake the CUDA libraries bundled with PyPI's torch for a toolkit, and fail.
    sed -i.orig 's/torch.version.cuda is not None/False/' "$source_dir/cmake/Modules/FindPytorch.cmake"
  fi
  "$python" -m pip wheel --quiet --no-cache-dir --no-deps --no-build-isolation --wheel-dir "$wheels" "$source_dir"
fi
# Builds with and without NCCL have the same version, so pip would keep the installed one.
"$python" -m pip uninstall --quiet --yes horovod 2>/dev/null
"$python" -m pip install --quiet "$wheels"/horovod-*.whl
"$python" -c "$is_built"
