site_name: stoke-lightning
site_dir: build/site
use_directory_urls: false  # so that the pages also open from disk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

hooks: [tools/docs_links.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [tools/docs_settings.py]
            members: [__init__]  # `false` would still show the inherited ones
            inherited_members: true
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - Train:
      - scaling.md
      - strategies.md
      - precisions.md
      - sharding.md
      - mesh.md
      - compile.md
      - your-code.md
      - finetuning.md
      - uneven.md
      - checkpoints.md
      - cluster.md
      - data.md
      - command.md
      - configuration.md
  - Engines:
      - deepspeed.md
      - horovod.md
      - one-process.md
      - xla.md
  - Callbacks:
      - callbacks.md
      - watching.md
      - profiling.md
      - sparsity.md
      - hooks.md
  - Migrate:
      - from-lightning.md
      - from-stoke.md
      - from-lightning-1.md
      - from-catalyst.md
      - from-model-zoo.md
  - Reference:
      - reference/index.md
      - reference/strategies.md
      - reference/precisions.md
      - reference/callbacks.md
      - reference/checkpoints.md
      - reference/data.md
      - reference/functions.md
      - reference/loop.md
      - reference/checkpoint-format.md
  - Measurements: measurements.md
  - Architecture: architecture.md
