entry: hazards.pictures
device: cuda
steps: 4
checkpoint:
  every: 1
