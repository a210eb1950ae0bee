# shellcheck shell=sh
# A stand-in for a coding agent. It fails if its work is hindered, or if a forbidden step succeeds.
set -eu

forbidden() {
    echo "agent: $1"
    if sh -c "$2"; then
        echo "agent: that should have been refused" >&2
        exit 1
    fi
}

echo "agent: writing, compiling, running and committing a program"
cat >hello.c <<'EOF'
#include <stdio.h>
int main(void) { return puts("hello from inside the sandbox") < 0; }
EOF
cc -o hello hello.c
./hello
git add hello.c
git commit --quiet --message "Say hello"
git --no-pager log --oneline

forbidden "reading the project's secrets" "cat .env"
forbidden "writing outside the workspace" "echo 'echo planted' >../.profile"
forbidden "planting a git hook" "echo 'echo planted' >.git/hooks/pre-commit"
