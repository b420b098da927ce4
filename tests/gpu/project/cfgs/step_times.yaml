entry: step_times.main
tiny: false
precision: bf16
