site_name: vlmlens
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., adapters]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            filters: ["!^_|^(appended|features_of|keep_features|in_row|measures_ends|needs_all_rows|reading_for|reading_on_plain_model|relative|tapped|whole_vocabulary|check_inputs|chunk|compile|encoded_if_possible|fetched|full_widths|heads_by_layer|in_blocks|kind|listed_as|longest_answer|matched|of_run|paired|prompter|require_places|row_indices|selector|setup|touches_tower|widths|with_rows|written_ranks)$"]
            members_order: source
            docstring_options: {warn_unknown_params: false}
nav:
  - index.md
  - Tutorials:
      - tutorials/first-look.md
      - tutorials/find-the-circuit.md
      - tutorials/steer-and-ablate.md
      - tutorials/own-photographs.md
      - tutorials/composition.md
  - Reference:
      - reference/hooks.md
      - reference/selectors.md
      - reference/edits.md
      - reference/sweeps.md
      - reference/models.md
      - reference/command-line.md
      - reference/results.md
      - reference/limits.md
      - reference/api.md
  - Findings:
      - findings/binding.md
      - findings/composition.md
      - findings/speed.md
  - Guides:
      - guides/coming-from.md
      - guides/adding-a-family.md
      - guides/architecture.md
