entry: hub_models.main
steps: 5
