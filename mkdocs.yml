site_name: foretrain
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: "*.py"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: source/**
theme:
  name: readthedocs
  highlightjs: false  # The site loads nothing from the network.
  navigation_depth: 2
  sticky_navigation: false  # Or the search box scrolls out of sight.
extra_css: [site.css]
markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.arithmatex: {generic: true}
nav:
  - index.md
  - Tutorials: [tutorials/budget.md, tutorials/trainer.md, tutorials/tagger.md]
  - Guides:
      - fitting.md
      - decisions.md
      - variables.md
      - trainers.md
      - study.md
      - loss.md
      - forecasting.md
      - reading.md
      - ntuples.md
      - jets.md
      - training.md
      - clusters.md
      - forking.md
  - Background: [methods.md, evidence.md, papers.md, glossary.md]
  - Reference: [reference/commands.md, reference/config.md, reference/python.md]
