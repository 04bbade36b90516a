#!/bin/sh
# janitor.sh GROUP FOLDER: when standard input closes, kill the process group and delete the folder.
# The kernel closes the pipe however the lab's process ends. The line "keep" spares the logs.
trap '' HUP INT TERM
read -r wish
kill -s KILL -- "-$1"

# A dying process may still be writing.
for _ in 1 2 3 4 5; do
  if [ "$wish" = keep ]; then rm -rf "$2/state"; else rm -rf "$2"; fi && break
  sleep 1
done
