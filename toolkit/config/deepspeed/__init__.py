"""DeepSpeed's config: read it, check it and patch it. None of this imports DeepSpeed."""
