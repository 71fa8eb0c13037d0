#!/bin/sh
# Installs, updates and removes tokscope. docs/install.md is its manual.
#
# Everything is first put together in a staging folder, and only then moved into place. A manifest
# has the SHA-256 of each file, so that no other file is ever replaced or removed. A bundle runs this
# script on boards that have only sh, tar and coreutils: hence no sed, grep or awk.
set -eu

usage() {
    cat <<'END'
usage: install.sh [install] [OPTIONS]     install the binary or the checkout that this script lies in
       install.sh update [REF] [OPTIONS]  build a tag or a branch, by default the one last used
       install.sh uninstall [--purge]     remove it; with --purge, the models too

  --prefix DIR           Where to install [default: ~/.local]
  --repo URL             Build from this git repository
  --ref REF              A tag or a branch of it
  --features LIST        Cargo features to build with
  --binary FILE          Install this binary, and build nothing
  --service SCOPE        Add a systemd unit for `tokscope serve`: user or system; none removes it
  --launcher PROGRAM     Run the binary through this, such as qemu-aarch64
END
    [ -z "$bundle" ] || say "${NL}A bundle takes only --prefix, --service and --launcher. \`head -c 4096 $(quoted "$bundle")\` shows what it is."
}

NL='
'
OWN=share/tokscope
MANIFEST_TITLE='# What install.sh put here. Format 1.'

say() { printf '%s\n' "$*"; }
note() { printf '%s\n' "$*" >&2; }
fail() { note "error: $*" && exit 2; }
has() { command -v "$1" >/dev/null 2>&1; }
exists() { [ -e "$1" ] || [ -L "$1" ]; }
contains() { case $1 in *"$2"*) ;; *) return 1 ;; esac; }
absolute() { case $1 in /*) say "$1" ;; *) say "$PWD/$1" ;; esac; }

# Of standard input.
sha256() {
    if has sha256sum; then sha256sum; else shasum -a 256; fi | cut -c 1-64
}

# replace TEXT OLD NEW
replace() {
    rest=$1
    while contains "$rest" "$2"; do
        printf '%s%s' "${rest%%"$2"*}" "$3"
        rest=${rest#*"$2"}
    done
    say "$rest"
}

# As it must be typed in a shell.
quoted() {
    case $1 in
        *[!A-Za-z0-9_./:@+-]*) say "'$(replace "$1" "'" "'\\''")'" ;;
        *) say "$1" ;;
    esac
}

# field TEXT KEY: the rest of the line that starts with "KEY: ".
field() {
    contains "$NL$1" "$NL$2: " || return 0
    rest=$NL$1
    rest=${rest#*"$NL$2: "}
    say "${rest%%"$NL"*}"
}

# ---- The command line

parse_arguments() {
    action='' prefix='' repo='' ref='' features='' binary='' service='' launcher='' bundle='' purge=''
    while [ $# -gt 0 ]; do
        word=$1
        shift
        case $word in
            -h | --help) usage && exit ;;
            --purge) purge=yes ;;
            --*=*) set_option "${word%%=*}" "${word#*=}" ;;
            -*) set_option "$word" "${1-}" && shift ;;
            *) set_word "$word" ;;
        esac
    done
    case ${action:=install}:$purge in
        install:yes | update:yes) fail "--purge goes with uninstall" ;;
        uninstall:*) [ -z "$repo$ref$features$binary$service" ] || fail "uninstall takes only --prefix and --purge" ;;
    esac
    [ -z "$bundle" ] || [ "$action" != update ] || fail "a bundle holds one version; run it without \`update\`"
    [ -z "$binary$bundle" ] || [ -z "$repo$ref$features" ] || fail "--repo, --ref and --features are for a build, but this binary is ready"
    [ -z "$binary" ] || [ -z "$bundle" ] || fail "a bundle has its own binary; leave out --binary"
    case $service in '' | user | system | none) ;; *) fail "found --service $service, expected user, system or none" ;; esac
}

set_word() {
    case $action:$ref:$1 in
        :*:install | :*:update | :*:uninstall) action=$1 ;;
        update::*) ref=$1 ;;
        *) fail "found $(quoted "$1"), expected install, update or uninstall; see --help" ;;
    esac
}

set_option() {
    case $1 in
        --prefix) prefix=$2 ;;
        --repo) repo=$2 ;;
        --ref) ref=$2 ;;
        --features) features=$2 ;;
        --binary) binary=$2 ;;
        --service) service=$2 ;;
        --launcher) launcher=$2 ;;
        # Only a bundle's first lines pass this.
        --bundle) bundle=$2 ;;
        *) fail "found the unknown option $1; see --help" ;;
    esac
    case $2 in '' | -* | *"$NL"*) fail "$1 needs a value, of one line" ;; esac
}

choose_prefix() {
    # The installed copy of this script looks after the prefix that it lies in.
    if [ -z "$prefix$bundle" ] && [ -f "$here/manifest" ] && [ "${here%/"$OWN"}" != "$here" ]; then
        prefix=${here%/"$OWN"}
    fi
    case ${prefix:=\~/.local} in
        \~ | \~/*)
            [ -n "${HOME-}" ] || fail "HOME is not set; name a folder with --prefix"
            prefix=$HOME${prefix#?}
            ;;
    esac
    prefix=$(absolute "$prefix")/
    # systemd ignores a path with .. in it, and the folder before the dots may not last.
    if contains "$prefix" /../; then
        above=$(cd -P "${prefix%/../*}/.." && pwd) || fail "cannot follow the .. in $prefix; name another --prefix"
        prefix=${above%/}/${prefix##*/../}
    fi
    while [ "$prefix" != / ] && [ "${prefix%/}" != "$prefix" ]; do prefix=${prefix%/}; done
    ! contains "$prefix" "$NL" || fail "the prefix has a line break in its name; name another with --prefix"
    stage=$prefix/.tokscope-staging
}

# ---- The manifest: "SUM  PATH" for a file, and "folder: PATH", "repo: URL" and the like

read_manifest() {
    manifest=''
    exists "$prefix/$OWN/manifest" || return 0
    manifest=$(cat "$prefix/$OWN/manifest") || fail "cannot read the manifest; run this as the user who installed"
    [ "${manifest%%"$NL"*}" = "$MANIFEST_TITLE" ] ||
        fail "$prefix/$OWN/manifest: this script did not write it; run the install.sh beside it, or name another --prefix"
}

# The lines of the manifest's files.
listed_files() {
    say "$manifest" | while IFS= read -r line; do
        case ${line%% *} in '' | *[!0-9a-f]*) ;; *) say "$line" ;; esac
    done
}

# Those that this script made, the innermost first.
listed_folders() {
    say "$new_folders$manifest" | while IFS= read -r line; do
        case $line in 'folder: '*) say "$line" ;; esac
    done | LC_ALL=C sort -ru
}

# write_manifest FILE_LINES
write_manifest() {
    {
        say "$MANIFEST_TITLE"
        printf 'repo: %s\nref: %s\nfeatures: %s\nservice: %s\nlauncher: %s\n' "$repo" "$ref" "$features" "$service" "$launcher"
        listed_folders
        say "$1"
    } >"$stage/manifest"
    # A repository's URL may hold a token.
    chmod 600 "$stage/manifest"
    move "$stage/manifest" "$prefix/$OWN/manifest"
}

# Whether the file is as this script left it. A model counts even if it is damaged, so that
# installing its bundle again repairs it.
is_ours() {
    [ -f "$prefix/$1" ] && [ ! -L "$prefix/$1" ] && contains "$manifest$NL" "  $1$NL" || return 1
    is_model "$1" || contains "$manifest$NL" "$NL$(sha256 <"$prefix/$1")  $1$NL"
}

is_model() { case $1 in "$OWN"/models/*) ;; *) return 1 ;; esac; }

remove_file() {
    if is_ours "$1"; then
        rm -f "$prefix/$1"
    elif exists "$prefix/$1"; then
        note "left $prefix/$1, which has changed since it was installed"
    fi
}

make_folder() {
    missing=$1
    while [ ! -d "$missing" ]; do
        new_folders="folder: $missing$NL$new_folders"
        missing=$(dirname "$missing")
    done
    mkdir -p "$1" || fail "cannot make $1; name another --prefix, or run this as a user who may"
}

remove_empty_folders() {
    while IFS= read -r line; do rmdir "${line#folder: }" 2>/dev/null || true; done
}

# The first step may be a copy to another file system; the last is atomic, even if the power fails.
move() {
    partial=${2%/*}/.partial-tokscope-$$
    mv -f "$1" "$partial" || fail "cannot write $2; free some space there, and run this again"
    ! has sync || sync "$partial" 2>/dev/null || true
    mv -f "$partial" "$2"
}

# ---- Staging

# The folder is also the lock. That of a killed run may hold a whole model.
clear_stage() {
    if [ -f "$stage/pid" ] && ! kill -0 "$(cat "$stage/pid")" 2>/dev/null; then rm -rf "$stage"; fi
    ! exists "$stage" || fail "another install.sh is at work in $prefix; if not, delete $stage"
    trap close_stage EXIT
    trap 'exit 129' HUP
    trap 'exit 130' INT
    trap 'exit 143' TERM
}

open_stage() {
    make_folder "$prefix"
    mkdir "$stage" || fail "cannot write to $prefix; name another --prefix, or run this as a user who may"
    has_stage=yes
    say $$ >"$stage/pid"
    mkdir "$stage/tree"
    : >"$stage/sums"
}

close_stage() {
    status=$?
    [ -z "$has_stage" ] || rm -rf "$stage"
    [ -z "$partial" ] || rm -f "$partial"
    if [ "$status" != 0 ]; then
        say "$new_folders" | LC_ALL=C sort -r | remove_empty_folders
    elif [ "$action" = uninstall ]; then
        listed_folders | remove_empty_folders
    fi
    [ "$status" != 1 ] || exit 2
}

# stage_file PATH MODE, from standard input.
stage_file() {
    mkdir -p "$stage/tree/${1%/*}"
    cat >"$stage/tree/$1"
    chmod "$2" "$stage/tree/$1"
    say "$(sha256 <"$stage/tree/$1")  $1" >>"$stage/sums"
}

# stage_release BINARY FOLDER: the folder may have the licence and a newer installer.
stage_release() {
    [ -f "$1" ] || fail "$1: no such file; expected a tokscope binary"
    stage_file bin/tokscope 755 <"$1"
    if [ -f "$2/install.sh" ]; then installer=$2/install.sh; else installer=$0; fi
    stage_file "$OWN/install.sh" 755 <"$installer"
    [ ! -f "$2/LICENSE" ] || stage_file "$OWN/LICENSE" 644 <"$2/LICENSE"
}

stage_build() {
    has cargo || fail "building needs Rust; install it, or give a ready binary with --binary"
    [ -f "$1/harness/Cargo.toml" ] || fail "${repo:-$1}: found no harness/Cargo.toml, expected tokscope's source"
    # With that folder in PATH, cargo does not tell the user to add it.
    (cd "$1" && PATH=$PATH:$stage/cargo/bin cargo install --locked --path harness --root "$stage/cargo" --features "$features") ||
        fail "the build failed, and nothing was changed"
    stage_release "$stage/cargo/bin/tokscope" "$1"
}

stage_revision() {
    has git || fail "fetching $repo needs git; install it"
    git init --quiet "$stage/source"
    git -C "$stage/source" fetch --quiet --depth 1 -- "$repo" "${ref:-HEAD}" ||
        fail "cannot fetch ${ref:-the default branch} from $repo, and nothing was changed; \`git ls-remote $(quoted "$repo")\` lists its tags and branches"
    git -C "$stage/source" checkout --quiet --detach FETCH_HEAD
    stage_build "$stage/source"
}

# Where the checkout's updates come from: its origin, or else itself.
repo_of_checkout() {
    [ ! -e "$here/.git" ] || git -C "$here" remote get-url origin 2>/dev/null || say "$here"
}

stage_source() {
    [ ! -d "$repo" ] || repo=$(absolute "$repo")
    if [ -n "$binary" ]; then
        stage_release "$binary" "$here"
    elif [ "$action" = update ] || [ -n "$repo$ref" ]; then
        [ -n "$repo$ref" ] || ref=$(field "$manifest" ref)
        : "${repo:=$(field "$manifest" repo)}" "${repo:=$(repo_of_checkout)}" "${features:=$(field "$manifest" features)}"
        [ -n "$repo" ] || fail "no repository is known; name one with --repo, or run the install.sh of a newer release or bundle"
        stage_revision
    elif [ -f "$here/harness/Cargo.toml" ]; then
        repo=$(repo_of_checkout)
        stage_build "$here"
    elif [ -f "$here/tokscope" ]; then
        stage_release "$here/tokscope" "$here"
    else
        fail "found neither tokscope's source nor its binary in $here; use update, --repo URL or --binary FILE"
    fi
}

# run BINARY ARGUMENTS
run() { ${launcher:+"$launcher"} "$@" </dev/null; }

stage_help() {
    # Version 0.1.0 has neither command.
    if run "$stage/tree/bin/tokscope" man -o "$stage/man" >/dev/null 2>&1; then
        for page in "$stage"/man/*.1; do
            [ ! -f "$page" ] || stage_file "share/man/man1/${page##*/}" 644 <"$page"
        done
    fi
    for pair in bash:bash-completion/completions/tokscope zsh:zsh/site-functions/_tokscope fish:fish/vendor_completions.d/tokscope.fish; do
        if run "$stage/tree/bin/tokscope" completions "${pair%:*}" >"$stage/script" 2>/dev/null; then
            stage_file "share/${pair#*:}" 644 <"$stage/script"
        fi
    done
}

# ---- Bundles: a header of 4,096 bytes, a tar archive, and the SHA-256 of both

# The header has checked the sum too, but cannot vouch for itself.
check_bundle() {
    size=$(wc -c <"$bundle")
    [ "$(head -c $((size - 64)) <"$bundle" | sha256)" = "$(tail -c 64 <"$bundle")" ] ||
        fail "$bundle is damaged, and nothing was installed; copy it again"
    header=$(head -c 4096 <"$bundle")
    [ "$(field "$header" format)" = 1 ] || fail "$bundle: found a bundle of another format; run it with sh"
}

check_board() {
    wanted=$(field "$header" architecture)
    [ -n "$launcher" ] || [ "$(uname -s) $(uname -m)" = "Linux $wanted" ] ||
        fail "$bundle is for Linux on $wanted, but this is $(uname -s) on $(uname -m); make it again with the right --arch. A 32-bit kernel cannot run tokscope"
    folder=$prefix
    while [ ! -d "$folder" ]; do folder=$(dirname "$folder"); done
    free=$(df -Pk "$folder" | tail -n 1 | tr -s ' ' | cut -d ' ' -f 4)
    needed=$((size / 1024 + 2048))
    case $free in '' | *[!0-9]*) return ;; esac
    [ "$free" -ge "$needed" ] ||
        fail "$folder has $((free / 1024)) MiB free, but the bundle needs $((needed / 1024 + 1)); free some, or name another --prefix"
    working=$(field "$header" 'cache KiB')
    [ "$free" -ge $((needed + working)) ] ||
        note "warning: run and verify need $((working / 1024 + 1)) MiB more; set TOKSCOPE_CACHE to a folder on another disk"
}

stage_bundle() {
    tail -c +4097 <"$bundle" | head -c $((size - 4096 - 64)) | (cd "$stage/tree" && tar -xmof -) ||
        fail "cannot unpack $bundle into $prefix, and nothing was installed"
    (cd "$stage/tree" && sha256sum -c SHA256SUMS >/dev/null) ||
        fail "the unpacked files differ from those in $bundle, and nothing was installed; is the disk failing?"
    cat "$stage/tree/SHA256SUMS" >>"$stage/sums"
}

# ---- The service

unit_path() {
    if [ "$1" = user ]; then say share/systemd/user/tokscope.service; else say lib/systemd/system/tokscope.service; fi
}

unit() {
    folder=$(replace "$prefix" % %%)
    cat <<END
# Written by install.sh. Settings belong in the environment file, or in \`systemctl edit\`.
[Unit]
Description=tokscope's OpenAI-compatible server
After=network.target
StartLimitIntervalSec=120
StartLimitBurst=5

[Service]
Type=exec
Environment=TOKSCOPE_MODEL=built-in TOKSCOPE_HOST=127.0.0.1 TOKSCOPE_PORT=8080
EnvironmentFile=-$folder/etc/tokscope/serve.env
ExecStart="$folder/bin/tokscope" serve --model=\${TOKSCOPE_MODEL} --host=\${TOKSCOPE_HOST} --port=\${TOKSCOPE_PORT} \$TOKSCOPE_OPTIONS
Restart=on-failure
RestartSec=5
# If memory runs out, it should cost the server and not sshd.
OOMScoreAdjust=500
UMask=0077
NoNewPrivileges=yes
LockPersonality=yes
MemoryDenyWriteExecute=yes
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM
END
    # A user's own systemd may lack the right to set these up.
    [ "$service" = user ] || cat <<'END'
DynamicUser=yes
CacheDirectory=tokscope
Environment=TOKSCOPE_CACHE=%C/tokscope HF_HOME=%C/tokscope/huggingface
CapabilityBoundingSet=
PrivateDevices=yes
PrivateTmp=yes
PrivateUsers=yes
ProtectClock=yes
ProtectControlGroups=yes
ProtectHome=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectProc=invisible
ProtectSystem=strict
END
    if [ "$service" = user ]; then target=default; else target=multi-user; fi
    printf '\n[Install]\nWantedBy=%s.target\n' "$target"
}

check_service() {
    case $service:$prefix in
        :*) ;;
        *[\"\'\\\$*?[]*) fail "systemd cannot run a program in $prefix; name a --prefix without quotes, \\, \$, *, ? or [" ;;
        system:/home/* | system:/root/*) fail "a system service cannot read $prefix; add --prefix /usr/local, or use --service user" ;;
    esac
}

stage_service() {
    unit | stage_file "$(unit_path "$service")" 644
    stage_file etc/tokscope/serve.env 600 <<'END'
# Settings of tokscope.service. Restart it after a change.
#TOKSCOPE_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct:Q4_K_M
# 0.0.0.0 opens the server to the network; set a key then.
#TOKSCOPE_HOST=127.0.0.1
#TOKSCOPE_PORT=8080
#TOKSCOPE_API_KEY=
# More flags of `tokscope serve`.
#TOKSCOPE_OPTIONS=--threads 4 --kv-memory 128
END
}

# Only if systemd's unit of that name is this very one.
stop_service() {
    has systemctl && [ -f "$prefix/$(unit_path "$1")" ] || return 0
    loaded=$(systemctl "--$1" show --property FragmentPath --value tokscope.service 2>/dev/null) || return 0
    [ -f "$loaded" ] && [ "$(cat "$loaded")" = "$(cat "$prefix/$(unit_path "$1")")" ] || return 0
    systemctl "--$1" disable --now tokscope.service || fail "cannot stop the service, and nothing was removed"
}

# ---- Installing and removing

refuse_to_replace() {
    if contains "$manifest$NL" "  $1$NL"; then why='has changed since it was installed'; else why='is not a file that this script installed'; fi
    fail "$prefix/$1 $why, and nothing was changed; move or delete it, or name another --prefix"
}

# Sets `incoming` to the staged files that may go into place.
choose_incoming() {
    incoming=''
    while IFS= read -r line; do
        path=${line#*  }
        # A bundle's list of names is only for the report.
        [ "$path" != MODELS ] || continue
        if ! exists "$prefix/$path" || is_ours "$path"; then
            incoming=$incoming$line$NL
        elif [ "$path" = bin/tokscope ] || [ "$path" = "$OWN/install.sh" ] || is_model "$path"; then
            refuse_to_replace "$path"
        else
            note "left your own $prefix/$path as it is"
        fi
    done <"$stage/sums"
}

# Whether a file of the last install stays: an earlier bundle's model does, unless this one has it too.
stays() {
    ! contains "$incoming" "  $1$NL" || return 1
    case $1 in
        "$OWN"/models/*) ! contains "$incoming" "  $OWN/models/$(say "$1" | cut -d / -f 4)/" ;;
        "$OWN"/wheels/*) ! contains "$incoming" "  $OWN/wheels/" ;;
        "$OWN"/LICENSE) ;;
        *) return 1 ;;
    esac
}

# for_paths FUNCTION FILE_LINES: calls it with each path, and its line.
for_paths() {
    while IFS= read -r each; do
        [ -z "$each" ] || "$1" "${each#*  }" "$each"
    done <<END
$2
END
}

make_folder_for() {
    make_folder "$prefix/${1%/*}"
    [ -w "$prefix/${1%/*}" ] || fail "cannot write to $prefix/${1%/*}, and nothing was changed"
}

move_unless_binary() { [ "$1" = bin/tokscope ] || move "$stage/tree/$1" "$prefix/$1"; }

keep_or_remove() {
    if stays "$1"; then
        kept=$kept$2$NL
    elif ! contains "$(cat "$stage/sums")$NL" "  $1$NL"; then
        remove_file "$1"
    fi
}

put_in_place() {
    choose_incoming
    for_paths make_folder_for "$incoming"
    earlier_service=$(field "$manifest" service)
    [ "${earlier_service:-$service}" = "$service" ] || stop_service "$earlier_service"
    earlier=$(listed_files) kept=''
    # With both versions listed, a run that is cut off here can be repeated or uninstalled.
    write_manifest "$incoming$earlier"
    for_paths move_unless_binary "$incoming"
    move "$stage/tree/bin/tokscope" "$prefix/bin/tokscope"
    for_paths keep_or_remove "$earlier"
    write_manifest "$incoming$kept"
}

name_wheel() {
    case $1 in *.whl) say "For Python: pip install --no-index --no-deps $(quoted "$prefix/$1")" ;; esac
}

report() {
    say "Installed $version as $prefix/bin/tokscope"
    contains ":$PATH:" ":$prefix/bin:" || say "It is not in PATH: export PATH=$(quoted "$prefix/bin"):\$PATH"
    [ ! -f "$stage/tree/MODELS" ] || while IFS= read -r name; do
        say "Check a model: tokscope verify $(quoted "$name")"
    done <"$stage/tree/MODELS"
    for_paths name_wheel "$incoming"
    if [ -n "$service" ]; then
        say "The service's settings: $prefix/etc/tokscope/serve.env"
        say "Start it: systemctl --$service enable $(quoted "$prefix/$(unit_path "$service")") && systemctl --$service restart tokscope"
    fi
    say "To update or uninstall: $(quoted "$prefix/$OWN/install.sh") --help"
}

do_install() {
    if [ -n "$service" ] && [ -z "$binary$bundle" ] && [ "$here" = "$prefix/$OWN" ] && [ "$action$repo$ref" = install ]; then
        # Only the service changes.
        binary=$prefix/bin/tokscope
        : "${launcher:=$(field "$manifest" launcher)}"
    fi
    : "${service:=$(field "$manifest" service)}"
    [ "$service" != none ] || service=''
    check_service
    [ -z "$bundle" ] || check_board
    open_stage
    read_manifest
    # Before a build of some minutes.
    is_ours bin/tokscope || ! exists "$prefix/bin/tokscope" || refuse_to_replace bin/tokscope
    if [ -n "$bundle" ]; then stage_bundle; else stage_source; fi
    version=$(run "$stage/tree/bin/tokscope" --version) || version=''
    [ "${version%% *}" = tokscope ] ||
        fail "the new binary is not a tokscope that runs on this $(uname -m) system, or $prefix is mounted noexec; nothing was changed"
    if [ -z "$repo" ]; then
        repo=$(field "$manifest" repo) ref=$(field "$manifest" ref) features=$(field "$manifest" features)
    fi
    stage_help
    [ -z "$service" ] || stage_service
    put_in_place
    report
}

# The binary knows which files in the cache folder it made.
purge_cache() {
    if is_ours bin/tokscope && run "$prefix/bin/tokscope" models --remove all >/dev/null && [ "${cache##*/}" = tokscope ]; then
        rmdir "$cache"/*/ "$cache" 2>/dev/null || true
    fi
    say "Downloads stay in the Hugging Face cache, which other programs share; \`hf cache rm\` removes them."
}

remove_unless_kept() {
    if [ -n "$keeps_models" ] && { is_model "$1" || [ "$1" = "$OWN/install.sh" ]; }; then
        kept=$kept$2$NL
    else
        remove_file "$1"
    fi
}

do_uninstall() {
    [ -n "$manifest" ] || { say "Nothing is installed in $prefix." && return; }
    [ -w "$prefix/$OWN" ] || fail "cannot write to $prefix/$OWN; run this as the user who installed"
    : "${launcher:=$(field "$manifest" launcher)}"
    stop_service user
    stop_service system
    cache=${TOKSCOPE_CACHE:-${XDG_CACHE_HOME:-${HOME-}/.cache}/tokscope}
    [ -z "$purge" ] || purge_cache
    keeps_models='' kept=''
    if [ -z "$purge" ] && contains "$manifest" "  $OWN/models/"; then keeps_models=yes; fi
    for_paths remove_unless_kept "$(listed_files)"
    say "Removed tokscope from $prefix."
    [ ! -d "$cache" ] || say "The cache folder stays, and tokscope needs nothing in it: $cache"
    ! exists "$prefix/etc/tokscope/serve.env" || say "The service's settings stay, with any key: $prefix/etc/tokscope/serve.env"
    [ "$(field "$manifest" service)" != system ] || say "What the service downloaded stays: /var/cache/private/tokscope"
    if [ -n "$keeps_models" ]; then
        # Not sooner, as the disk may have been full.
        open_stage
        write_manifest "$kept"
        say "Its models stay. To remove them: $(quoted "$prefix/$OWN/install.sh") uninstall --purge"
    else
        rm -f "$prefix/$OWN/manifest"
    fi
}

main() {
    umask 022
    # Under a git hook, these would point git at another repository.
    unset CDPATH GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
    here=$(cd -- "$(dirname -- "$0")" && pwd)
    new_folders='' has_stage='' partial=''
    parse_arguments "$@"
    has sha256sum || has shasum || fail "found neither sha256sum nor shasum; install coreutils"
    [ -z "$bundle" ] || check_bundle
    choose_prefix
    clear_stage
    read_manifest
    if [ "$action" = uninstall ]; then do_uninstall; else do_install; fi
}

main "$@"
