# Tune a language model toward a classifier's reward. toolkit/experiments/ppo_sentiment/README.md explains each key.
defaults:
  - size: cpu
  - ppo_sentiment: ${size}
  - alg: ppo
  - _self_

entry: toolkit.experiments.ppo_sentiment.main

compile: false  # true trains with torch.compile; see docs/guides/gpus.md

data:
  root: null  # a .txt, .tsv or .csv file of sentences, or a folder of them; null uses the built-in prompts
  prompt_words: 3
  held_out: 0.2

# A model is a folder, a hub name, or NAME@REVISION.
policy:
  model: distilbert/distilgpt2@2290a62682d06624634c1f46a6ad5be0f47f38aa
  temperature: 0.7

reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english@714eb0fa89d2f80546fda750413ed43d93601a13
  label: POSITIVE

predict:
  prompt: null  # null continues the held-out prompts

checkpoint:
  best_metric: val/reward
  best_mode: max
