site_name: nflkit
site_description: Measure how simple a network is, make it simpler, and prove that it generalizes.
# Links end in .html, so that site/ can be browsed without a server.
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Guides:
      - recipes.md
      - data.md
      - tables.md
      - classifiers.md
      - effective-degree.md
      - finetuning.md
      - reinforcement-learning.md
      - studies.md
      - compare.md
      - language-models.md
      - certify.md
      - certificates.md
      - holdout.md
      - independence.md
      - devices.md
      - extending.md
  - Reference:
      - api.md
      - metrics.md
      - formats.md
      - results.md
  - Development:
      - architecture.md
      - contributing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # GitHub's anchors, so that a link to a heading also works in the repository.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
