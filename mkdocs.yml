site_name: keras_sbn
site_description: Batch normalization with statistics per site, sensor or domain, for Keras 3
site_dir: build/site
use_directory_urls: false # so that the site can be read from disk
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Tutorial: index.md
  - How to:
      - The layers in your own model: own-model.md
      - New subjects and streams: new-subjects.md
      - A pretrained model: pretrained.md
      - Does it help on my data?: compare.md
      - No context labels: kmeans.md
      - AdaMatch: adamatch.md
      - Federated learning: federated.md
      - Export and serving: serving.md
      - On a device: device.md
      - Data: data.md
  - How the layer works: layer.md
  - Results: results.md
  - Performance: performance.md
  - Reference: reference.md
  - Contributing: architecture.md

theme:
  name: material
  font: false # Its fonts would be fetched from Google.
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [wide.css]

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/call_arguments.py]
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }
            docstring_section_style: list
            filters: ["!^_", "!^(check_labels|with_views)$"]
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
