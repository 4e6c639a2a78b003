#!/bin/sh
# Installs the programs that tests need and PATH lacks. Only Redis is required: a test that needs
# another one is skipped without it.
set -eu
cd "$(dirname "$0")/.."
PATH=$PATH:$PWD/.tools/bin

# program:conda-forge package
missing=
for tool in redis-server:redis-server docker-compose:docker-compose buf:buf grpcurl:grpcurl \
  helm:kubernetes-helm kube-apiserver:kubernetes-server etcd:etcd prometheus:prometheus; do
  command -v "${tool%:*}" >/dev/null || missing="$missing ${tool#*:}"
done

# One package that conda-forge lacks for this system would fail them all.
[ "$(uname -sm)" = "Linux x86_64" ] ||
  missing=$(echo "$missing" | sed 's/ kubernetes-server//; s/ etcd//; s/ prometheus//')

if [ -n "$missing" ] && command -v micromamba >/dev/null; then
  [ -d .tools/conda-meta ] && action=install || action=create
  # shellcheck disable=SC2086
  micromamba "$action" --quiet --yes --prefix "$PWD/.tools" --channel conda-forge $missing ||
    echo "micromamba could not install$missing" >&2
fi

if ! command -v redis-server >/dev/null; then
  if command -v apt-get >/dev/null; then
    [ "$(id -u)" = 0 ] && sudo= || sudo=sudo
    $sudo apt-get update -qq && $sudo apt-get install -qq --yes redis-server
  elif command -v brew >/dev/null; then
    brew install redis
  else
    echo "The tests need redis-server on PATH" >&2
    exit 1
  fi
fi

# conda-forge has no Chromium. It is optional, so never ask for a password, and never fail.
if ! command -v chromium >/dev/null && command -v apt-get >/dev/null && [ "$(id -u)" = 0 ]; then
  { apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium; } >/dev/null ||
    echo "No chromium: the page's tests will be skipped" >&2
fi
