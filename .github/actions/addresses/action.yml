name: Addresses
description: Tells the build where the repository and the site are
inputs:
  site-url:
    description: The site's address, if it is not the default of Pages
    default: ""
runs:
  using: composite
  steps:
    # Not from github.event, for which a schedule promises no payload.
    - run: |
        host="${GITHUB_REPOSITORY_OWNER,,}.github.io"
        name="${GITHUB_REPOSITORY#*/}"
        if [ "${name,,}" = "$host" ]; then default="https://$host/"; else default="https://$host/$name/"; fi
        echo "EDGEWISE_SITE_URL=${SITE_URL:-$default}" >> "$GITHUB_ENV"
        echo "EDGEWISE_REPOSITORY=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" >> "$GITHUB_ENV"
      env:
        SITE_URL: ${{ inputs.site-url }}
      shell: bash
