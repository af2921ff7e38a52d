name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints/*.txt
      # The tests of saturation on AVX2 skip without it. Those of the HTML report use the runner's own browser.
      - name: Install qemu-user
        run: sudo apt-get update -qq && sudo apt-get install -y -qq --no-install-recommends qemu-user
      - run: make test
        env:
          # pip ranks this index's 2.x.y+cpu above PyPI's 2.x.y, which is a CUDA build of several GB.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
