# shellcheck shell=bash
# Messages, quoting, and child processes that a signal can interrupt.

speaker=tpu.sh
child=
child_must_finish=false

# In a subshell: after a write to a closed terminal, old bash replays the text into later output.
say() { (printf '%s: %s\n' "$speaker" "$*" >&2) || true; }

fail() {
  say "$@"
  exit 1
}

mistake() {
  say "$@"
  exit 2
}

# Prints the arguments as one line of POSIX shell. `printf %q` would need bash at the other end.
quoted() {
  local word line='' quote=\' escaped="'\\''" plain='^[A-Za-z0-9_./:=@,+-]+$'
  for word in "$@"; do
    if [[ $word =~ $plain ]]; then
      line+=" $word"
      continue
    fi
    line+=" '"
    while [[ $word == *"$quote"* ]]; do
      line+=${word%%"$quote"*}$escaped
      word=${word#*"$quote"}
    done
    line+="$word'"
  done
  printf '%s\n' "${line# }"
}

# Bash holds a trap back until a foreground command ends, but leaves `wait` at once. The child
# has its own process group, so that Ctrl-C reaches the launcher alone.
interruptible() {
  local status
  set -m
  "$@" </dev/null &
  child=$!
  set +m
  wait "$child"
  status=$?
  child=
  return "$status"
}

end_child() {
  [[ -n $child ]] || return 0
  $child_must_finish || kill -TERM -- "-$child" 2>/dev/null
  wait "$child" 2>/dev/null
  child=
}
