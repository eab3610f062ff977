#!/usr/bin/env bash
# usage: compare_with_arm.sh NATIVE_DIGESTS ARM_DIGESTS
set -euo pipefail

expected=$("$1" | sed -n 's/^scalar //p')
on_arm=$(qemu-aarch64 -L /usr/aarch64-linux-gnu "$2")
[[ -n $expected ]]
for name in neon scalar; do
    diff <(echo "$expected") <(sed -n "s/^$name //p" <<<"$on_arm")
    echo "aarch64 $name: all $(wc -l <<<"$expected") digests equal this machine's"
done
