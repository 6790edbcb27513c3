# Times each pushed branch against main. docs/teams.md says how to keep the runner safe.
on:
  push:
    branches-ignore: [main]
permissions:
  contents: read
jobs:
  kernels:
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v4
        with: {path: base, ref: main, persist-credentials: false}
      - uses: actions/checkout@v4
        with: {path: change, persist-credentials: false}
      - run: scons -C base sweep=bf16_rcr bench cache="$RUNNER_TEMP/cache"
      - run: scons -C change sweep=bf16_rcr compare against=../base/build cache="$RUNNER_TEMP/cache"
      - if: always()
        run: cat change/build/*/bf16_rcr/compare.md >> "$GITHUB_STEP_SUMMARY"
