name: Build the image
description: Build one flavour on a hosted runner, and train in it.

inputs:
  flavor:
    description: cuda or cpu
    required: true

runs:
  using: composite
  steps:
    - name: Make room for CUDA
      if: inputs.flavor == 'cuda'
      shell: bash
      run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
    - name: Build
      shell: bash
      env:
        FLAVOR: ${{ inputs.flavor }}
      run: make build
    - name: Train on the CPU, which is all that this runner has
      shell: bash
      env:
        FLAVOR: cpu
        IMAGE: toolkit:${{ inputs.flavor }}
        ARGS: steps=20
      run: docker compose up --exit-code-from trainer trainer
