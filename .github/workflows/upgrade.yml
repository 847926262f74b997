name: Upgraded lock

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: sudo apt-get update && sudo apt-get install --yes libegl1 libopengl0 libegl-mesa0 libgl1-mesa-dri
      - run: pip install uv
      - run: uv lock --upgrade
      # The scripts' headers pin the committed lock, so that test would fail at every new release.
      - run: uv run pytest -m "" -k "not header_pins"
        env:
          PLAINRL_REQUIRE_LIBRARIES: "1"
