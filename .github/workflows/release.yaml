# On a tag such as v0.1.0, publishes the sdist, the wheels and the image.
#
# The package index must trust this workflow in the environment `release`. The image needs the repository's variables
# IMAGE_REGISTRY (a host), IMAGE_NAME (a path on it) and IMAGE_REGISTRY_USER, and the secret IMAGE_REGISTRY_TOKEN.
name: release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - name: Check that the tag is the package's version
        run: ls "dist/specdec_serve-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v5
        with:
          name: sdist
          path: dist

  wheel:
    needs: sdist
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/download-artifact@v6
        with:
          name: sdist
      # From the sdist, which shows that it is complete.
      - run: pipx run --spec 'cibuildwheel>=4.4,<5' cibuildwheel --output-dir dist ./*.tar.gz
      # Not in the build's container, whose glibc is too old for llguidance's wheels.
      - name: Install the wheel on a newer Python, and generate
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --no-cache-dir dist/*.whl
          .venv/bin/specdec generate "Why is the sky blue?" --model HuggingFaceTB/SmolLM2-135M-Instruct --max-tokens 16
      - uses: actions/upload-artifact@v5
        with:
          name: wheel-${{ runner.arch }}
          path: dist

  image:
    needs: wheel
    runs-on: ubuntu-24.04
    environment: release
    env:
      REGISTRY: ${{ vars.IMAGE_REGISTRY }}
      NAME: ${{ vars.IMAGE_NAME }}
      REGISTRY_USER: ${{ vars.IMAGE_REGISTRY_USER }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Name the image
        run: echo "IMAGE=${REGISTRY:?set IMAGE_REGISTRY}/${NAME:?set IMAGE_NAME}:${GITHUB_REF_NAME#v}" >> "$GITHUB_ENV"
      - run: docker build --file k8s/Dockerfile --tag "$IMAGE" .
      - run: docker run --rm "$IMAGE" specdec generate Hello --model HuggingFaceTB/SmolLM2-135M-Instruct --max-tokens 16
      - name: Push the image
        env:
          TOKEN: ${{ secrets.IMAGE_REGISTRY_TOKEN }}
        run: |
          echo "$TOKEN" | docker login "$REGISTRY" --username "$REGISTRY_USER" --password-stdin
          docker push "$IMAGE"

  # Last, since an index takes each version only once.
  packages:
    needs: image
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
