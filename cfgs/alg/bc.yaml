# Filtered behaviour cloning, for ppo_sentiment.
name: bc
keep: 0.25  # the share of a step's rollouts, by reward, that the policy imitates
