# make docs copies this file and the pages to build/, and Zensical builds the site there.
site_name: toolkit
docs_dir: pages
site_dir: site

theme:
  font: false # it would come from another host
  features: [navigation.tabs, navigation.footer, content.code.copy, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

extra_css: [docs/site/wide.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

nav:
  - Home: README.md
  - Start here:
      - docs/start/tutorial.md
      - docs/start/rules.md
  - Guides:
      - docs/guides/README.md
      - docs/guides/experiment.md
      - docs/guides/config.md
      - docs/guides/recipes.md
      - docs/guides/script.md
      - docs/guides/lightning.md
      - docs/guides/transformers.md
      - docs/guides/fine-tune.md
      - docs/guides/notebook.md
      - docs/guides/debug.md
      - docs/guides/gpus.md
      - docs/guides/container.md
      - docs/guides/cluster.md
      - docs/guides/spot.md
      - docs/guides/shard.md
      - docs/guides/search.md
      - docs/guides/track.md
      - docs/guides/compare.md
      - docs/guides/prove.md
      - docs/guides/hand-over.md
  - Reference:
      - docs/reference/README.md
      - docs/reference/api.md
      - docs/reference/commands.md
      - docs/reference/config.md
      - docs/reference/files.md
      - Built-in experiments:
          - mipnerf_dyn: toolkit/experiments/mipnerf_dyn/README.md
          - mipnerf_pose: toolkit/experiments/mipnerf_pose/README.md
          - dialog_lm: toolkit/experiments/dialog_lm/README.md
          - ppo_sentiment: toolkit/experiments/ppo_sentiment/README.md
  - When a run stops: docs/stops.md
  - How it works:
      - docs/how-it-works/README.md
      - docs/how-it-works/limits.md
      - docs/how-it-works/portable.md
      - docs/how-it-works/speed.md
      - docs/how-it-works/status.md
  - Project:
      - CHANGELOG.md
      - docs/development/architecture.md
      - docs/development/ci.md
