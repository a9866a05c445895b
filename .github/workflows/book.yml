name: Test and publish

on:
  push:
    branches: [main]
  pull_request:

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
      - uses: actions/cache@v6 # The public data sets and checkpoints of the drift tests.
        with:
          path: ~/.cache/topk
          key: topk-${{ hashFiles('topk/lab/data/datasets.py', 'topk/lab/models/zoo.py') }}
      - run: make peers test
      - uses: actions/upload-pages-artifact@v5
        with:
          path: build/book/_build/html

  publish:
    if: github.event_name == 'push'
    needs: test
    runs-on: ubuntu-latest
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
