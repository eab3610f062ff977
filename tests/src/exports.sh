#!/bin/sh
# Usage: exports.sh LIBRARY HEADER. The library must export the header's functions, and no more.
set -eu
exported=$(nm -D --defined-only "$1" | awk '{print $3}' | sort)
declared=$(sed -n 's/^OSP_API [^(]*\(osp_[a-z_]*\)(.*/\1/p' "$2" | sort)
[ -n "$declared" ] && [ "$exported" = "$declared" ] && exit
echo "exported or declared, but not both:"
printf '%s\n' "$exported" "$declared" | sort | uniq -u
exit 1
