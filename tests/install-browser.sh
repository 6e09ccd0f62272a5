#!/bin/sh
# The Layers tab is tested in Chromium. Find one, or install one. $1 is the environment's bin folder.
set -eu
[ -z "${HOOKLOG_CHROMIUM:-}" ] || exit 0
for name in chromium chromium-browser google-chrome; do
    if command -v "$name" >/dev/null; then exit 0; fi
done
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium
else
    "$1/playwright" install chromium
fi
