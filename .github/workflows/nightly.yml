# Apart from publish.yml, since GitHub turns off the whole of a scheduled workflow after 60 quiet
# days, and a push must still publish then.
name: Nightly

on:
  schedule:
    - cron: "17 3 * * *"

permissions: {}

jobs:
  publish:
    # The most that its jobs may ask for. Each takes only its own part.
    permissions:
      contents: read
      id-token: write
      pages: write
    uses: ./.github/workflows/publish.yml
