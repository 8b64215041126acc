site_name: torchbvm
site_dir: build/site
use_directory_urls: false  # so that the built pages also link up when opened as files
theme: {name: mkdocs, highlightjs: false, navigation_depth: 3}
validation: {omitted_files: warn, anchors: warn}
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_labels: false
            line_length: 100
            show_if_no_docstring: true
            show_signature_annotations: true
            show_object_full_path: true
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
nav:
  - Start: index.md
  - Guides:
      - Variance components and heritability: variance-components.md
      - Mauna Loa's CO2: co2.md
      - Bayesian optimisation: botorch.md
      - Integrals and expectations: integrals.md
      - prediction.md
      - training.md
      - Large data: large-data.md
  - Error bars: [report.md, Supported models and limits: models.md, priors.md, estimate.md, posterior.md, methods.md, advice.md, intervals.md]
  - Using a result: [plots.md, saving.md, compare.md]
  - Can they be trusted?: [wrong-models.md, bootstrap.md, simulate.md, statistics.md, assumptions.md, paper.md]
  - Reference: [api.md, interpolation.md, mathematics.md, accuracy.md, benchmarks.md, architecture.md, contributing.md]
