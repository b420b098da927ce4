name: Image

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: image-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  build:
    if: github.ref_type != 'tag'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        flavor: [cpu, cuda]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/build-image
        with:
          flavor: ${{ matrix.flavor }}

  # A job of its own, so that only a tag gets a token that can write.
  publish:
    if: github.ref_type == 'tag'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        flavor: [cpu, cuda]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/build-image
        with:
          flavor: ${{ matrix.flavor }}
      - name: Push
        env:
          FLAVOR: ${{ matrix.flavor }}
          REGISTRY: ${{ vars.IMAGE_REGISTRY }}
          LOGIN: ${{ vars.IMAGE_REGISTRY_USER || github.actor }}
          TOKEN: ${{ secrets.IMAGE_REGISTRY_TOKEN || github.token }}
        run: |
          published="${REGISTRY:?Set the repository variable IMAGE_REGISTRY}/${GITHUB_REPOSITORY,,}:$GITHUB_REF_NAME-$FLAVOR"
          docker login "$REGISTRY" --username "$LOGIN" --password-stdin <<< "$TOKEN"
          docker tag "toolkit:$FLAVOR" "$published"
          docker push "$published"
