format: jb-book
root: book/index
parts:
  - caption: Start
    chapters:
      - file: notebooks/tutorial
      - file: book/claims
      - file: notebooks/own-model
      - file: book/background
  - caption: The top-k paper
    chapters:
      - file: book/kfool
      - file: notebooks/topk-figure-2
      - file: notebooks/topk-figure-3
      - file: notebooks/topk-table-1
      - file: notebooks/topk-table-2
      - file: notebooks/topk-table-3
      - file: notebooks/topk-figure-5
      - file: notebooks/topk-open-questions
      - file: book/kuap
      - file: notebooks/topk-figure-4
      - file: notebooks/topk-table-4
      - file: notebooks/topk-figure-7
      - file: notebooks/topk-figure-8
      - file: notebooks/topk-kuap-seeds
  - caption: The uncertainty paper
    chapters:
      - file: book/localized
      - file: notebooks/uncertainty-figure-1
      - file: notebooks/uncertainty-table-1
      - file: notebooks/uncertainty-table-4
      - file: notebooks/uncertainty-figure-5
      - file: notebooks/uncertainty-places
  - caption: Our methods
    chapters:
      - file: book/min-norm
      - file: notebooks/benchmark
      - file: notebooks/benchmark-checks
      - file: book/criteria
      - file: notebooks/criteria
      - file: book/universal
      - file: notebooks/benchmark-universal
      - file: book/sparse
      - file: notebooks/localized-top-k
      - file: notebooks/benchmark-localized
      - file: notebooks/benchmark-interfaces
  - caption: Manual
    chapters:
      - file: book/installing
      - file: book/evaluating
      - file: book/library
      - file: book/fitting
      - file: book/masks
      - file: book/command-line
      - file: book/scaling
      - file: book/api
      - file: book/reproducing
      - file: book/data
      - file: book/results
      - file: book/architecture
  - caption: Appendix
    chapters:
      - file: book/glossary
      - file: book/departures
      - file: book/status
      - file: book/bibliography
