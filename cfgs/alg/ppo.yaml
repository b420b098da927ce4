# Proximal policy optimisation, for ppo_sentiment.
name: ppo
clip: 0.2
gae_lambda: 0.95
value_weight: 0.5
stop_kl: 0.1  # a step's updates end once the policy is this far from the one that sampled, in nats a token

kl:
  coefficient: 0.08  # at the start
  target: 4.0  # distance from the reference, in nats a completion
  gain: 0.2
