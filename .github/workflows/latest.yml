name: Test the newest releases

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      TOPK_BROWSER: google-chrome # The runner's own.
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          check-latest: true
      - run: make peers test CONSTRAINTS=
      - name: Show how the versions differ from constraints.txt
        if: ${{ !cancelled() }}
        run: make constraints CONSTRAINTS= && git diff constraints.txt
