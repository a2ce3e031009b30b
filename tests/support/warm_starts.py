"""Forks ctrforge's subprocesses from a parent that has imported PyTorch, numba and pyarrow already.

Those imports take most of a short run's time. The forked process imports ctrforge itself, and is adopted by
the process that asked for it, so pipes, signals and exit codes work as usual. Any other command starts as
usual too, such as one under a launcher, a test's own script, or one with a test's own $PYTHONPATH.

This file is also the warm parent's program, so it must not import ctrforge or pytest.
"""

import ctypes
import gc
import importlib
import inspect
import os
import pickle
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import types
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds, sendfds
from pathlib import Path

_TESTS = Path(__file__).parents[1]
_SCRIPTS = ("ctrforge", "ctrforge-entrypoint")
_MODULES = ("ctrforge", "trainer.task")
# Python or a library reads these while it starts, so each set of values gets a warm parent of its own.
_STARTUP_VARIABLES = ("PYTHON", "LD_", "OMP_", "NUMBA_", "TORCH_", "TRITON_", "LANG", "LC_", "TZ")
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NAME = 15
_NAME = b"warm parent"

_start_cold = subprocess.Popen._execute_child
_usual_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
_libc = ctypes.CDLL(None)
_lock = threading.Lock()
# The sockets to this process's warm parents, by `_key`.
_parents = {}


def install():
    """Makes `subprocess` fork ctrforge's commands from a warm parent."""
    if sys.platform == "linux":
        subprocess.Popen._execute_child = _start


def children(pid):
    """The ids of the processes that a process's main thread has started, without its warm parent."""
    listed = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [int(child) for child in listed if Path(f"/proc/{child}/comm").read_bytes().strip() != _NAME]


def _is_ours(words):
    """Whether a command line starts ctrforge, or a process that ctrforge itself starts."""
    if "serve" in words:  # a server forks its workers, and must do without PyTorch
        return False
    if words[0] != sys.executable:
        return words[0] in [str(Path(sys.executable).with_name(script)) for script in _SCRIPTS]
    option, value = [*words, "", ""][1:3]
    return value in _MODULES if option == "-m" else value.startswith("import sys; sys.path = ")


def _has_usual_path(environment):
    entries = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    return all(entry in _usual_path or Path(entry).is_relative_to(_TESTS) for entry in entries)


def _key(environment):
    variables = {item for item in environment.items() if item[0].startswith(_STARTUP_VARIABLES)}
    return os.getpid(), _wants_torch(environment), frozenset(variables)


def _wants_torch(environment):
    return "STANDIN_HUGECTR_RELEASE" not in environment  # NVIDIA's image has no PyTorch


def _start(process, *arguments):
    """Takes the place of the method with which `Popen` forks and executes a command."""
    given = inspect.signature(_start_cold).bind(process, *arguments).arguments
    environment = {k: os.fspath(v) for k, v in (os.environ if given["env"] is None else given["env"]).items()}
    is_list = isinstance(given["args"], list | tuple) and not given["pass_fds"]
    words = [os.fsdecode(word) for word in given["args"]] if is_list else [""]
    if not (_is_ours(words) and _has_usual_path(environment)):
        return _start_cold(process, *arguments)
    folder = os.path.abspath(given["cwd"] or ".")
    request = pickle.dumps((words, environment, folder, given["start_new_session"], sys.path))
    pipes = [given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
    streams = [own if end == -1 else end for own, end in enumerate([pipes[0], pipes[3], pipes[5]])]
    with _lock:
        parent = _parents.get(_key(environment)) or _start_parent(environment)
        process.pid = _adopt_child(parent, streams, request, pickle.dumps(given["preexec_fn"]))
    process._child_created = True
    process._close_pipe_fds(*pipes)
    return None


def _start_parent(environment):
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, __file__, str(theirs.fileno())]
        quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        parent = subprocess.Popen(command, env=environment, cwd="/", pass_fds=[theirs.fileno()], **quiet)
    parent.returncode = 0  # nobody waits for it, and it ends when the socket closes
    _parents[_key(environment)] = ours
    return ours


def _adopt_child(parent, streams, request, preexec_fn):
    """Has a warm parent fork a process and leave it an orphan, which Linux then gives to this process."""
    ours, theirs = socket.socketpair()
    with Connection(ours.detach()) as child:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)
        try:
            with theirs:
                sendfds(parent, [theirs.fileno(), *streams])
            child.recv()  # the warm parent says that the orphan has been handed over
        finally:
            _libc.prctl(_PR_SET_CHILD_SUBREAPER, 0)
        child.send_bytes(request)
        child.send_bytes(preexec_fn)
        return child.recv()


def _import_libraries():
    gc.disable()
    for name in ["pyarrow.compute", "pyarrow.csv", "pyarrow.parquet", *["torch"] * _wants_torch(os.environ)]:
        importlib.import_module(name)
    sys.modules["scipy.linalg"] = None  # as ctrforge.jit.decorators hides it
    importlib.import_module("numba.np.arraymath")
    del sys.modules["scipy.linalg"]
    importlib.import_module("numba.core.registry").cpu_target.target_context.refresh()
    gc.freeze()
    gc.enable()


def _serve(requests):
    """Forks an orphan for each request, and returns only in that orphan: its connection and its streams."""
    _libc.prctl(_PR_SET_NAME, _NAME)
    while True:
        try:
            connection, *streams = recvfds(requests, 4)
        except EOFError:
            os._exit(0)
        connection = Connection(connection)
        if not (middle := os.fork()):
            if os.fork():
                os._exit(0)
            requests.close()
            _libc.prctl(_PR_SET_NAME, b"python")
            return connection, streams
        os.waitpid(middle, 0)
        with connection:
            connection.send(None)
        for stream in streams:
            os.close(stream)


def _become_command(requests):
    """Serves requests, and returns only in a process that is ready to run the command line returned."""
    connection, streams = _serve(requests)
    words, environment, folder, has_own_session, parents_path = connection.recv()
    if has_own_session:
        os.setsid()
    # Only a descendant can hand processes to this one, so it keeps a warm parent for its own children.
    ours, theirs = socket.socketpair()
    if not os.fork():
        for unused in (ours, connection):
            unused.close()
        for stream in streams:
            os.close(stream)
        return _become_command(theirs)
    theirs.close()
    _parents[_key(environment)] = ours
    install()

    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    tempfile.tempdir = None
    # New processes would not share their random numbers.
    sys.modules["numpy"].random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    with connection:
        own_path, sys.path = sys.path, parents_path  # where `preexec_fn` comes from
        if preexec_fn := connection.recv():
            preexec_fn()
        sys.path = own_path
        connection.send(os.getpid())
    return words


def _run(words):
    """Runs a command line as Python would."""
    sys.orig_argv = words
    if words[0] != sys.executable:
        sys.argv = words
        sys.path.insert(0, os.path.dirname(words[0]))
        runpy.run_path(words[0], run_name="__main__")
        return
    _, option, value, *arguments = words
    sys.argv = [option, *arguments]
    sys.path.insert(0, os.getcwd() if option == "-m" else "")
    if option == "-m":
        runpy.run_module(value, run_name="__main__", alter_sys=True)
    else:
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(value, vars(main))


if __name__ == "__main__":
    sys.path.pop(0)
    _import_libraries()
    _run(_become_command(socket.socket(fileno=int(sys.argv[1]))))
