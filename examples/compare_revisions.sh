#!/usr/bin/env bash
# Measures a command at another revision and in this checkout, prints Markdown, and exits 1 unless it is no slower.
#   compare_revisions.sh REVISION 'COMMAND' [FLAGS OF kprof bench]
# FAIL_ABOVE (5, in percent) may be set.
set -euo pipefail
trap 'exit 2' ERR # status 1 is kept for the gate
if [ $# -lt 2 ]; then
  echo "usage: compare_revisions.sh REVISION 'COMMAND' [FLAGS OF kprof bench]" >&2
  exit 2
fi
revision=$1 command=$2
shift 2
if [[ " $command " =~ \ /[^\ ]*\.py\  ]]; then
  echo "$command: give the script by a relative path, or both revisions would run the same file" >&2
  exit 2
fi

work=$(mktemp -d)
trap 'rm -rf "$work"; git worktree prune' EXIT
git worktree add --quiet --detach "$work/base" "$revision"
before="cd $(printf %q "$work/base/$(git rev-parse --show-prefix)") && $command"
kprof bench "$before" "$command" --fail-above "${FAIL_ABOVE:-5}" --markdown "$@" || exit
