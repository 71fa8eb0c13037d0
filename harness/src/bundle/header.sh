#!/bin/sh
{
set -euC
size=$(wc -c <"$0")
found=$(head -c $((size - 64)) <"$0" | sha256sum)
if [ "$found" = "$(tail -c 64 <"$0")  -" ]; then
exec sh -c "$(tail -c +4609 <"$0" | head -c @INSTALLER_BYTES@)" install.sh --bundle "$0" "$@"
fi
printf 'error: %s is damaged, and nothing was installed; copy it again\n' "$0" >&2
exit 2
}
exit 2
