"""The built-in Hydra configs, installed as `toolkit.cfgs`."""
