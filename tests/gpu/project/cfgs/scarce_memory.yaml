entry: scarce_memory.main
