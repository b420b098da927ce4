"""One start of ranks on a run folder: what training, resuming and replaying share."""
