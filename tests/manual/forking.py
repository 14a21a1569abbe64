"""A `python` that starts with torch loaded, which saves five seconds in each of the docs' commands.

A server imports torch once. The `python` that `commands` puts on the PATH sends it its arguments,
variables, folder and streams, and the server forks. The fork hides torch until the program imports
it, and runs `sitecustomize`, so samerun starts as in a new process. What a fork cannot be, such as
a Python with another hash seed, is a real one.
"""

import atexit
import gc
import importlib.machinery
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

CLIENT = """#!{python} -IS
import json, os, signal, socket, sys
words = {words!r} + sys.argv[1:]
del words[: words[:1] == ["-u"]]
has_files = len(os.listdir("/dev/fd")) > 4  # the three streams, and this listing
has_flags = not words or (words[0].startswith("-") and words[0] != "-m")
if has_flags or has_files or os.environ.get("PYTHONHASHSEED", "0") != "0":
    os.execv({python!r}, [{python!r}, *words])
server = socket.socket(socket.AF_UNIX)
server.connect({address!r})
socket.send_fds(server, [b"."], [0, 1, 2])
server.sendall(json.dumps([words, dict(os.environ), os.getcwd()]).encode() + b"\\n")
answers = server.makefile()
fork = int(answers.readline())
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: os.kill(fork, number))
status = int(answers.readline())
sys.exit(status if status >= 0 else 128 - status)
"""
COMMANDS = {
    "python": [],
    "pytest": ["-m", "pytest"],
    "samerun": ["-m", "samerun"],
    "torchrun": ["-m", "torch.distributed.run"],
}


@contextmanager
def commands():
    """Start the server, and give a folder of commands that use it."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address = os.path.join(folder, "socket")
        listener.bind(address)
        listener.listen()
        for name, words in COMMANDS.items():
            path = Path(folder, name)
            path.write_text(CLIENT.format(python=sys.executable, words=words, address=address))
            path.chmod(0o755)
        server = subprocess.Popen(
            [sys.executable, "-P", __file__, folder],
            stdin=listener,
            env={**os.environ, "PYTHONHASHSEED": "0"},
        )
        listener.close()
        try:
            yield folder
        finally:
            server.terminate()
            server.wait()


class Hidden:
    """Takes torch out of `sys.modules`, and puts it back when it is imported."""

    def __init__(self):
        names = [name for name in sys.modules if name.partition(".")[0] == "torch"]
        self.modules = {name: sys.modules.pop(name) for name in names}
        self.spec = self.modules["torch"].__spec__

    def find_spec(self, name, path=None, target=None):
        return importlib.machinery.ModuleSpec(name, self) if name == "torch" else None

    def create_module(self, spec):
        return self.modules["torch"]

    def exec_module(self, module):
        module.__spec__ = self.spec
        sys.modules.update(self.modules)


def serve(folder):
    import ml_dtypes  # noqa: F401
    import numpy.random
    import torch._dynamo  # which every optimizer imports

    sys.executable = os.path.join(folder, "python")
    listener = socket.socket(fileno=os.dup(0))
    gc.freeze()
    while True:
        client, _ = listener.accept()
        if os.fork():
            client.close()
            threading.Thread(target=os.wait, daemon=True).start()
            continue
        _, streams, _, _ = socket.recv_fds(client, 1, 3)
        request = json.loads(client.makefile().readline())
        if fork := os.fork():
            client.sendall(b"%d\n" % fork)
            client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
            os._exit(0)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        torch.default_generator.seed()
        numpy.random.seed()
        sys.meta_path.insert(0, Hidden())
        try:
            os._exit(become(*request))
        finally:
            os._exit(120)


def become(words, variables, folder):
    """Run a program as Python would, and return its exit status."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    try:
        if importlib.machinery.PathFinder.find_spec("sitecustomize"):
            sys.modules.pop("sitecustomize", None)
            importlib.import_module("sitecustomize")
        sys.orig_argv = [sys.executable, *words]
        main = sys.modules["__main__"] = type(sys)("__main__")
        if words[0] == "-m":
            sys.argv = words[1:]
            sys.path.insert(0, folder)
            runpy._run_module_as_main(words[1])
        else:
            sys.argv, main.__file__ = words, os.path.abspath(words[0])
            sys.path.insert(0, os.path.dirname(main.__file__))
            exec(compile(Path(main.__file__).read_bytes(), main.__file__, "exec"), vars(main))
        status = 0
    except SystemExit as exit:
        status = exit.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException as error:
        sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
        sys.excepthook(type(error), error, error.__traceback__)
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.__stdout__.flush()
    sys.__stderr__.flush()
    return status


if __name__ == "__main__":
    serve(sys.argv[1])
