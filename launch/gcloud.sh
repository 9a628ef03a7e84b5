# shellcheck shell=bash disable=SC2034,SC2154  # tpu.sh's parts share their variables
# Every gcloud call goes through here, so that --dry-run sees them all.

readonly TRIES=4

# Leaves gcloud's output in $scratch/out and $scratch/err.
cloud() {
  local command=(gcloud "$@" ${project:+"--project=$project"} --quiet)
  if $dry_run; then
    quoted "${command[@]}"
    pretend "$@" >"$scratch/out" 2>"$scratch/err"
  else
    interruptible redirected "${command[@]}"
  fi
}

redirected() { exec "$@" >"$scratch/out" 2>"$scratch/err"; }

tpus() { cloud compute tpus "$@" "--zone=$zone"; }

# What a dry run hears back: a slice that is granted at once and a trainer that succeeds.
pretend() {
  case "${3:-} ${4:-}" in
    'queued-resources create') touch "$scratch/created" ;;
    'queued-resources delete') touch "$scratch/deleted" ;;
    'queued-resources describe')
      if [[ -e $scratch/deleted || ($verb =~ create|train && ! -e $scratch/created) ]]; then
        echo NOT_FOUND >&2
        return 1
      fi
      echo "ACTIVE|SERVICE|${label:-manual}|"
      ;;
    'tpu-vm describe') echo 1 ;;
    'tpu-vm ssh') echo '@ worker state exit-0' ;;
  esac
}

# The last call's complaint, without gcloud's connection chatter.
last_error() {
  grep -Ev '^(SSH|SCP): Attempting|^Using s.. batch size|^$' "$scratch/err" | uniq | tail -n 30
}

pause() { $dry_run || interruptible sleep "$poll"; }

retry() {
  local try
  for ((try = 1; try < TRIES; try++)); do
    "$@" && return
    pause
  done
  "$@"
}

# Read once: switching gcloud's project during a long run must not hide the slice.
choose_project() {
  if [[ -n $project ]] || $dry_run; then return; fi
  cloud config get project && project=$(cat "$scratch/out")
  [[ -n $project ]] ||
    mistake "No project is set. Give --project=ID, or run: gcloud config set project ID"
}

# Only a missing bucket is a mistake: the workers may have permissions that the user lacks.
check_bucket() {
  local bucket=${workdir#gs://}
  bucket=gs://${bucket%%/*}
  if ! cloud storage buckets describe "$bucket" '--format=value(name)' &&
    grep -q 'not found: 404' "$scratch/err"; then
    mistake "The bucket $bucket does not exist. Correct --workdir, or create it (docs/tpu.md)."
  fi
}
