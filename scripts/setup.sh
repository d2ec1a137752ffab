# Sourced by the other scripts, with the pip requirement to install: makes .venv and puts it on the PATH.
set -eu
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
PATH="$PWD/.venv/bin:$PATH"
echo "Installing opkiln into .venv" >&2
pip install --quiet --editable "$requirement"
