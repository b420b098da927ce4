"""Read, patch and divide a DeepSpeed config."""
