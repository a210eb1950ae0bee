# shellcheck shell=dash
# The guest's process 1: runs the command, relays its output, and reports its status last.
job=/run/vm/job
mkfifo /run/vm/exited /run/vm/relayed
exec 4<>/run/vm/exited 5<>/run/vm/relayed

# A background job starts with SIGINT and SIGQUIT ignored, which the command must not inherit.
run() {
    (exec /usr/bin/env --default-signal /run/vm/busybox sh "$job/command.sh" </dev/null 2>&6 3>&- 4>&- 5>&- 6>&-)
    echo $? >&4
}
{
    { run 6>&1 >&3 | cat >>"$job/stderr" 3>&-; } 3>&1 | cat >>"$job/stdout"
    echo >&5
} &

until read -r status <&4; do :; done
# A process left behind may hold the pipes open for ever.
# shellcheck disable=SC3045 # busybox has -t
read -r -t 2 _ <&5
echo "$status" >"$job/status"
exec sleep 1000
