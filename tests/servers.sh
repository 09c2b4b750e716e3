#!/usr/bin/env bash
# Installs the servers that the remote tests start on loopback: SeaweedFS, for S3, and OpenSSH. Needs micromamba.
set -euo pipefail
prefix="${VIVACE_TEST_SERVERS:-$(cd "$(dirname "$0")/.." && pwd)/.venv-servers}"
[ -x "$prefix/bin/weed" ] && [ -x "$prefix/bin/sshd" ] ||
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge seaweedfs openssh
