#!/bin/sh
# Unpacks the archives beside this file, once, and runs something from them. Needs tar and xz, and no Node or network.
set -eu

case ${1-} in
test | bench | mnist | node) ;;
*)
  cat >&2 <<'USAGE'
Usage: sh run.sh test [file or option of vitest ...]   By default test/cuda, and test/gpu if the pack has webgpu.
       sh run.sh bench [row or option ...]             By default row cuda.
       sh run.sh mnist [option ...]                    Needs a pack with mnist.
       sh run.sh node [argument ...]                   Node, in the project's folder.
USAGE
  exit 2
  ;;
esac
job=$1
shift

pack=$(CDPATH='' cd "$(dirname "$0")" && pwd)
root=$pack/unpacked-$(cat "$pack"/*.tar.xz | cksum | cut -d ' ' -f 1)

unpack() {
  stage=$(mktemp -d "$pack/stage-XXXXXX")
  trap 'rm -rf "$stage"' EXIT
  pids=
  for archive in "$pack"/*.tar.xz; do
    XZ_OPT=--threads=0 tar --extract --xz --no-same-owner --file "$archive" --directory "$stage" &
    pids="$pids $!"
  done
  failed=
  for pid in $pids; do wait "$pid" || failed=1; done
  [ -z "$failed" ] || exit 1
  # Another run may have got there first.
  mv -T "$stage" "$root" 2>/dev/null || [ -d "$root" ]
  rm -rf "$stage"
}
[ -d "$root" ] || unpack

export PATH="$root/bin:$PATH"
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$root/lib"

case $job in
test)
  export TENSORYARD_CUDA="${TENSORYARD_CUDA-card}"
  if [ $# -eq 0 ]; then
    set -- test/cuda
    [ ! -f "$pack/webgpu.tar.xz" ] || set -- test/cuda test/gpu
  fi
  cd "$root"
  exec node node_modules/vitest/vitest.mjs run "$@"
  ;;
bench)
  has_torch='import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'
  if [ -z "${TENSORYARD_TORCH_PYTHON+named}" ] && python3 -c "$has_torch" 2>/dev/null; then
    export TENSORYARD_TORCH_PYTHON=python3
  fi
  [ $# -gt 0 ] || set -- cuda
  exec node "$root/bench/index.js" "$@"
  ;;
mnist)
  if [ ! -f "$pack/mnist.tar.xz" ]; then
    echo 'This pack has no MNIST data. Make it again with: npm run pack:gpu -- mnist' >&2
    exit 2
  fi
  exec node "$root/examples/mnist/index.js" "$@"
  ;;
node)
  cd "$root"
  exec node "$@"
  ;;
esac
