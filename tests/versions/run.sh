#!/bin/sh
# Usage: run.sh SET [pytest's arguments]. Runs the tests with the versions in SET.txt, on a copy of the checkout.
# The environment takes several GB. It is removed afterwards, unless VERSIONS_DIR names a folder to keep it in.
set -eu
name=$1
shift
cd "$(dirname "$0")/../.."
pins=$PWD/tests/versions/$name.txt
python=$(sed -n 's/^# python: //p' "$pins")
home=${VERSIONS_DIR:-$(mktemp -d)}
[ -n "${VERSIONS_DIR:-}" ] || trap 'rm -rf "$home"' EXIT
venv=$home/$name
copy=$home/$name-source

[ -d "$venv" ] || "$python" -m venv "$venv" || { echo "The set '$name' needs $python on PATH." >&2; exit 1; }
rm -rf "$copy"
mkdir -p "$copy"
git ls-files -z --cached --others --exclude-standard | tar --null --ignore-failed-read -T - -cf - | tar -xf - -C "$copy"
cd "$copy"
"$venv/bin/pip" install --quiet --constraint "$pins" --editable ".[dev]"
"$venv/bin/pip" list 2>/dev/null | grep -iE '^(torch|tensorboard|protobuf|numpy|(pytorch-)?lightning|transformers) '
"$venv/bin/pytest" "$@"
# Status 5 means that none of the chosen tests takes a device.
"$venv/bin/pytest" --device cuda "$@" || [ $? = 5 ]
