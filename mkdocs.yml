site_name: evenbatch
site_dir: build/site
strict: true
theme: {name: mkdocs, color_mode: auto, highlightjs: false}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
nav:
  - Start:
      - index.md
      - concepts.md
  - Guide:
      - modes.md
      - sizes.md
      - resuming.md
      - measuring.md
      - large-datasets.md
      - streams.md
      - inference.md
      - devices.md
  - Trainers:
      - frameworks.md
      - hugging-face.md
      - your-own-loss.md
      - potentials.md
      - speech-and-events.md
  - Reference:
      - api.md
      - guarantees.md
      - formats.md
      - upgrading.md
      - benchmarks.md
  - Internals:
      - algorithm.md
      - contributing.md
      - adding-a-trainer.md
