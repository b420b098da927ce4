"""Tune a pretrained language model toward a sentiment classifier's reward, by PPO or behaviour cloning."""

from toolkit.experiments.ppo_sentiment.experiment import main

__all__ = ["main"]
