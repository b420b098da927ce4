"""Mirror a run's metrics and pictures to TensorBoard and W&B, from processes that training never waits for."""
