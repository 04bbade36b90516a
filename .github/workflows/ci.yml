name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      CARGO_TARGET_DIR: /mnt/drover/target
      DROVER_CACHE: /mnt/drover/tools
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      # Compiling aws-sdk-ec2 takes about 9 GB of memory, which is more than a private repository's runner has.
      - name: Free some disk and add swap
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
          sudo install -d -o "$USER" /mnt/drover
          sudo fallocate --length 8G /mnt/drover/swap
          sudo chmod 600 /mnt/drover/swap
          sudo mkswap /mnt/drover/swap
          sudo swapon /mnt/drover/swap

      - name: Install the Rust of Cargo.toml
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
          rustup default "$version"

      # The lab's tools are fetched each time: the node image has device files, which a cache cannot hold.
      - name: Restore the dependencies' build
        id: cache
        uses: actions/cache/restore@v4
        with:
          path: |
            ~/.cargo/registry
            ${{ env.CARGO_TARGET_DIR }}
          key: cargo-${{ runner.os }}-${{ hashFiles('Cargo.lock', '**/Cargo.toml') }}
          restore-keys: cargo-${{ runner.os }}-

      # Real nodes need root. The runner's conda fetches the old kubelets; it comes last, so that Python is the system's.
      - name: Run .ci/run
        run: |
          sudo git config --system --add safe.directory "$GITHUB_WORKSPACE"
          sudo --preserve-env=CARGO_TARGET_DIR,DROVER_CACHE \
            env "PATH=$PATH:$CONDA/bin" "CARGO_HOME=$HOME/.cargo" "RUSTUP_HOME=$HOME/.rustup" .ci/run

      - name: Leave only the dependencies in the build
        id: trim
        if: github.ref == 'refs/heads/main' && steps.cache.outputs.cache-hit != 'true'
        run: |
          sudo chown -R "$USER" "$HOME/.cargo" "$CARGO_TARGET_DIR"
          cargo clean --locked --workspace

      - name: Save the dependencies' build
        if: steps.trim.outcome == 'success'
        uses: actions/cache/save@v4
        with:
          path: |
            ~/.cargo/registry
            ${{ env.CARGO_TARGET_DIR }}
          key: ${{ steps.cache.outputs.cache-primary-key }}
