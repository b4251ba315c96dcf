site_name: gpuckpt
site_description: Asynchronous, checksummed checkpoints for GPU training, stored as Zarr
# So that the built site can be read straight from the disk.
use_directory_urls: false
watch: [gpuckpt, CHANGELOG.md]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.tabs]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

# `--strict` turns each of these into a failure.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.snippets: { check_paths: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            # The options of a save are documented by name, and taken as `**options`.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_", "^__(call|getitem)__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            # The bases and the source are in private modules.
            show_bases: false
            show_source: false
            show_attribute_values: false
            show_if_no_docstring: true
            show_root_heading: true

nav:
  - Start:
      - index.md
      - quickstart.md
  - Guides:
      - guides/training-loop.md
      - guides/frequent.md
      - guides/stalls.md
      - guides/write-less.md
      - guides/resume.md
      - guides/fine-tune.md
      - guides/ranks.md
      - guides/dcp.md
      - guides/buckets.md
      - guides/trainers.md
      - guides/accelerate.md
      - guides/switching.md
      - guides/export.md
      - guides/cli.md
  - API:
      - api/index.md
      - api/manager.md
      - api/saving.md
      - api/restoring.md
      - api/state.md
      - api/export.md
      - api/integrations.md
      - api/tensorflow.md
      - api/errors.md
  - Reference:
      - reference/index.md
      - reference/state.md
      - reference/objects.md
      - reference/modules.md
      - reference/libraries.md
      - reference/saving.md
      - reference/restoring.md
      - reference/reading.md
      - reference/manager.md
      - reference/frequent.md
      - reference/ranks.md
      - gpu.md
      - reference/storage.md
      - reference/buckets.md
      - reference/trainers.md
      - reference/accelerate.md
      - reference/formats.md
      - reference/export.md
      - reference/cli.md
      - reference/tensorflow.md
  - Format: format.md
  - Performance: performance.md
  - Development:
      - architecture.md
      - commit.md
      - testing.md
      - gpu-check.md
      - contributing.md
  - Changelog: changelog.md
