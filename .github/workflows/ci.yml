name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-latest
    # Debian 12 has the oldest supported GCC and Python, and the clang-format that the code is laid out with.
    container: debian:12
    timeout-minutes: 120
    env:
      PIP_NO_CACHE_DIR: "1" # A second copy of torch's CUDA libraries would take gigabytes of the runner's disk.
    steps:
      - uses: actions/checkout@v5
      - run: .ci/run
