# shellcheck shell=bash
# Runs steps, and ends with a list of what was skipped: every line that starts with SKIPPED, whether
# from `skip`, a test or a script.

logs=$(mktemp -d)
touch "$logs/all"
declare -A started=()

step() {
    printf '\n== %s (at %d s)\n' "$*" "$SECONDS"
    "$@" 2>&1 | tee -a "$logs/all" || {
        echo "FAILED $*" >>"$logs/failed"
        return 1
    }
}

skip() {
    echo "SKIPPED $*" | tee -a "$logs/all"
}

# Runs a function in the background. Its output is shown by `wait_for_started`.
start() {
    # In a process group of its own, so that all of it can be stopped.
    set -m
    "$1" >"$logs/$1" 2>&1 </dev/null &
    set +m
    started[$1]=$!
}

wait_for_started() {
    local name status
    for name in "${!started[@]}"; do
        status=0
        wait "${started[$name]}" || status=$?
        unset "started[$name]"
        printf '\n== %s has ended (at %d s)\n' "$name" "$SECONDS"
        cat "$logs/$name"
        if [ "$status" != 0 ]; then
            echo "FAILED $name" >>"$logs/failed"
            return "$status"
        fi
    done
}

install_packages() {
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    [ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -y -qq --no-install-recommends "$@"
}

# Installs the Debian package that has this program's name.
need() {
    command -v "$1" >/dev/null || install_packages "$1"
}

summarise() {
    local status=$? name
    for name in "${!started[@]}"; do
        # Stopping apt or pip half way would leave a broken installation.
        [[ $name == install_* ]] || kill -- "-${started[$name]}" 2>/dev/null || true
    done
    wait
    printf '\n== Summary (at %d s)\n' "$SECONDS"
    grep -a '^SKIPPED' "$logs/all" | sort -u || [ "$status" != 0 ] || echo "Nothing was skipped."
    if [ "$status" = 0 ]; then
        echo "PASSED"
    else
        echo "SKIPPED every step that had not ended before the failure"
        cat "$logs/failed" 2>/dev/null || echo "FAILED"
    fi
    rm -rf "$logs"
}
trap summarise EXIT
