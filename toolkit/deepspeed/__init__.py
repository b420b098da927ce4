"""All of DeepSpeed: its config, which needs no torch, and its backend."""
