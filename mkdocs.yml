site_name: torchbvm
site_dir: build/site
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, anchors: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
nav:
  - index.md
  - Error bars: [report.md, models.md, priors.md, estimate.md, posterior.md, advice.md, intervals.md, large-data.md]
  - Using a posterior: [prediction.md, botorch.md, training.md, plots.md, saving.md, compare.md]
  - Can they be trusted?: [wrong-models.md, bootstrap.md, simulate.md, statistics.md, assumptions.md, paper.md]
  - Quadrature: [integrals.md, interpolation.md]
  - Reference: [api.md, mathematics.md, accuracy.md, benchmarks.md, architecture.md, contributing.md]
