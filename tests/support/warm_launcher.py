"""Has a warm server run a program, and stands in for that process: `warm_launcher.py SOCKET ARGUMENT...`.

The program gets this process's arguments, environment, working directory, umask and standard streams. SIGINT and
SIGTERM are passed on to it, and this process ends as it ends. Start-up time is the whole point, so import little here.
"""

import marshal
import os
import signal
import socket
import sys


def main():
    address, *arguments = sys.argv[1:]
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    request = {
        "pid": os.getpid(),
        "arguments": arguments,
        "environment": dict(os.environ),
        "directory": os.getcwd(),  # noqa: PTH109 (pathlib is slow to import)
        "umask": os.umask(0),
    }
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(marshal.dumps(request))

    replies = connection.makefile("rb")
    pid = int(replies.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _frame: os.kill(pid, received))
    status = int(replies.readline())

    if status < 0:  # a signal ended it
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    main()
