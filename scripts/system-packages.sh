#!/bin/sh
# Installs the Debian or Ubuntu packages named on the command line, if any is missing and that needs no password.
# Otherwise it says which they are; CMake downloads the C++ libraries that it does not find.
set -eu
command -v dpkg-query >/dev/null || exit 0

missing=""
for package in "$@"; do
  dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

as_root=""
if [ "$(id -u)" != 0 ]; then
  if ! sudo -n true 2>/dev/null; then
    echo "Going on without these packages. If the build fails, run: sudo apt-get install$missing"
    exit 0
  fi
  as_root="sudo -n"
fi
echo "Installing with apt-get:$missing"
$as_root apt-get update -qq
# shellcheck disable=SC2086
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
