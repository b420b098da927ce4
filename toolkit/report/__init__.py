"""`toolkit report`: one HTML page about some runs, which needs no network."""
