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
      - quickstart.md
      - watching.md
  - Your data:
      - graphs.md
      - text.md
      - speech.md
      - events.md
  - Concepts:
      - concepts.md
      - modes.md
      - shapes.md
      - sources.md
      - resuming.md
      - calibration.md
      - chunks.md
      - mixtures.md
      - streams.md
      - inference.md
      - scale.md
      - checks.md
  - Trainers:
      - frameworks.md
      - your-own-loss.md
      - devices.md
      - mace.md
      - nequip.md
      - trl.md
      - fairchem.md
      - metatrain.md
      - graphnet.md
      - another-trainer.md
  - Reference:
      - api.md
      - command.md
      - guarantees.md
      - formats.md
      - upgrading.md
      - glossary.md
      - benchmarks.md
  - Internals:
      - algorithm.md
      - contributing.md
      - adding-a-trainer.md
