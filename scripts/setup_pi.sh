#!/usr/bin/env bash
# Version 0.1.0 documents this path.
exec "$(dirname "$0")/setup/setup_pi.sh" "$@"
