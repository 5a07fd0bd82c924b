# A GitHub Actions workflow that grades each pull request's policy changes.
name: Policy
on: pull_request
permissions:
  contents: read
jobs:
  review:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with: {path: head}
      - uses: actions/checkout@v6
        with: {path: base, ref: "${{ github.event.pull_request.base.sha }}"}
      - uses: actions/setup-python@v6
        with: {python-version: "3.15"}
      - run: pip install -r head/requirements.txt
      - name: Compare the policy with the base branch
        run: |
          (cd base && fsm-tooluse policy show --tools app.py -o ../base.json)
          (cd head && fsm-tooluse policy show --tools app.py -o ../head.json)
          fsm-tooluse policy diff base.json head.json >> "$GITHUB_STEP_SUMMARY"
