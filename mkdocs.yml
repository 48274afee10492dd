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
            extensions: [docs/stub_exports.py]
            filters: public
            heading_level: 3
            separate_signature: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            docstring_options: {warn_missing_types: false}
nav:
  - index.md
  - concepts.md
  - Tutorials:
      - tutorials/your-own-task.md
      - tutorials/score-a-benchmark.md
      - tutorials/first-look.md
      - tutorials/why-that-word.md
      - tutorials/follow-an-answer.md
      - tutorials/find-the-circuit.md
      - tutorials/steer-and-ablate.md
      - tutorials/own-photographs.md
      - tutorials/video.md
      - tutorials/composition.md
  - Recipes:
      - recipes/which-heads-read-a-box.md
      - recipes/where-the-picture-stops-mattering.md
      - recipes/published-interventions.md
      - recipes/steer-a-generation.md
      - recipes/weigh-a-steering-vector.md
      - recipes/learn-a-subspace.md
      - recipes/train-an-autoencoder.md
      - recipes/choose-a-lens.md
      - recipes/work-on-a-fine-tune.md
      - recipes/add-a-study.md
  - Reference:
      - reference/hooks.md
      - reference/blocks.md
      - reference/selectors.md
      - reference/answers.md
      - reference/edits.md
      - reference/sweeps.md
      - reference/saliency.md
      - reference/learning.md
      - reference/tasks.md
      - reference/circuits.md
      - reference/models.md
      - reference/model-types.md
      - reference/video.md
      - reference/large-models.md
      - reference/command-line.md
      - reference/results.md
      - reference/limits.md
      - reference/api.md
  - Findings:
      - findings/calibration.md
      - findings/own-tasks.md
      - findings/interventions.md
      - findings/saliency.md
      - findings/learning.md
      - findings/binding.md
      - findings/composition.md
      - findings/small-models.md
      - findings/speed.md
  - Guides:
      - guides/coming-from.md
      - guides/adding-a-family.md
      - guides/architecture.md
