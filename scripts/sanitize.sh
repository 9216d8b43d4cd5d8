#!/bin/sh
# Runs the C++ tests of the core, the page pool and the I/O threads under ASan with UBSan, then under TSan.
set -eu
for sanitizers in address,undefined thread; do
  folder="build/sanitize-${sanitizers%%,*}"
  cmake -S . -B "$folder" -DLOWTIDE_TESTS=ON -DLOWTIDE_SANITIZE="$sanitizers" -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS=-O1 --log-level=WARNING
  cmake --build "$folder"
  # The sanitizers of GCC 12 cannot cope with the address randomisation of recent kernels.
  setarch -R ctest --test-dir "$folder" --output-on-failure -j 2
done
