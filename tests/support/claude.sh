#!/bin/sh
# A stub for `claude plugin …` that records its arguments.
echo "$*" >>"$HOME/claude-calls"
if [ -n "${CLAUDE_REFUSAL:-}" ]; then
    echo "$CLAUDE_REFUSAL" >&2
    exit 1
fi
