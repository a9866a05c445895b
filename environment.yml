name: topk
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.15
  - pip
  - pip: # conda-forge has no PyTorch for Python 3.15.
      - -c constraints.txt
      - -e .[book,transformers]
      - jupyterlab
