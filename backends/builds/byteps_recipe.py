"""BytePS's core, scheduler and server over ZeroMQ, for tensors in host memory."""

from neurst_like.backends.builds.recipe import NATIVE, Edit, Recipe

_VERSION = "0.2.5.post15"
_CORE = "byteps/common"
_PS = "3rdparty/ps-lite/src"
_VAN = f"{_PS}/zmq_van.h"


def _after(path: str, anchor: str, addition: str, reason: str) -> Edit:
    return Edit(path, anchor, f"{anchor}\n{addition}", reason)


_NO_PYTHON = "One unused function would need Python's headers, which many machines lack."
_RECEIVERS_SPIN = "ps-lite's receiving threads retry without waiting."
_NO_SOCKET_FILES = "Socket files outlive a killed worker, and serve only workers of one machine."
_NO_NAMED_MEMORY = "Named shared memory collides between workers, and outlives a killed one."
_LEAK = "ps-lite leaks memory with every message."
_ZMQ_LIMITS = (
    "ZeroMQ drops a connection whose peer pauses for 30 s during the handshake, and when it has "
    "1,000 messages queued, ps-lite blocks with the lock that receiving needs."
)
_LIFT_ZMQ_LIMITS = (
    "int none = 0; for (int limit : {ZMQ_HANDSHAKE_IVL, ZMQ_SNDHWM, ZMQ_RCVHWM})\n"
    "CHECK_EQ(zmq_setsockopt(SOCKET, limit, &none, sizeof none), 0) << zmq_strerror(errno);"
)
_NOISE = "Every process prints this as it starts."

_TO_COMPILE = (
    Edit(f"{_CORE}/common.h", "#include <Python.h>", "struct PyObject;", _NO_PYTHON),
    Edit(
        f"{_CORE}/operations.cc",
        'Py_BuildValue("(Kf)", entry->ts, entry->speed)',
        "nullptr",
        _NO_PYTHON,
    ),
)

_TO_WAIT_WITHOUT_SPINNING = (
    _after(_VAN, "#include <zmq.h>", '#include "zmq_waiter.h"', _RECEIVERS_SPIN),
    _after(_VAN, "std::mutex mu_;", "ZmqWaiter waiter_;", _RECEIVERS_SPIN),
    Edit(
        _VAN,
        "std::lock_guard<std::mutex> lk(mu_);\n          // the zmq_msg_recv",
        "std::unique_lock<std::mutex> lk(mu_);\n          // the zmq_msg_recv",
        _RECEIVERS_SPIN,
    ),
    _after(_VAN, "EAGAIN) { // ZMQ_DONTWAIT", "waiter_.Wait(socket, lk);", _RECEIVERS_SPIN),
    Edit(
        _VAN,
        "return ZmqSendMsg(socket, msg);",
        "int sent = ZmqSendMsg(socket, msg); waiter_.AfterSend(socket); return sent;",
        _RECEIVERS_SPIN,
        count=2,
    ),
    _after(
        _VAN,
        "should_stop_ = true;",
        "{ std::lock_guard<std::mutex> lk(mu_); waiter_.WakeAll(); }",
        _RECEIVERS_SPIN,
    ),
)

_TO_ANSWER_SOONER = (
    Edit(
        f"{_CORE}/core_loops.cc",
        "[task, q]() { FinishOrProceed(task); });",
        "nullptr);\nFinishOrProceed(task);",
        "A pull waits a round trip for its push's receipt, though ZeroMQ keeps the two in order.",
    ),
    Edit(
        "3rdparty/ps-lite/include/ps/internal/customer.h",
        "recv_queue_.Push(recved);",
        "recv_handle_(recved);\n"
        "if (!recved.meta.request) {\n"
        "  AddResponse(recved.meta.timestamp, 1);\n"
        "  tracker_cond_.notify_all();\n"
        "}",
        "Each message wakes one more thread, only to run a handler that never blocks.",
    ),
)

_TO_LEAVE_NO_FILES = (
    _after(
        f"{_CORE}/communicator.cc",
        "initSocket(int rank, const std::string& path) {",
        "return -1;",
        _NO_SOCKET_FILES,
    ),
    Edit(
        f"{_CORE}/communicator.cc",
        'BPS_LOG(DEBUG) << "Listening on socket " << _local_rank;',
        "return;",
        _NO_SOCKET_FILES,
    ),
    Edit(
        f"{_CORE}/communicator.h",
        "!std::remove(fd_path.c_str())",
        "false",
        _NO_SOCKET_FILES,
        count=2,
    ),
    Edit(
        f"{_CORE}/shared_memory.cc",
        "shm_open(shm_name.c_str(), O_CREAT | O_RDWR, 0666)",
        "memfd_create(shm_name.c_str(), MFD_CLOEXEC)",
        _NO_NAMED_MEMORY,
    ),
    _after(
        f"{_CORE}/shared_memory.cc",
        "MAP_SHARED, shm_fd, 0);",
        "close(shm_fd);",
        "The core leaks a file descriptor for every key.",
    ),
    Edit(f"{_CORE}/shared_memory.h", "shm_unlink(it.first.c_str());", "", _NO_NAMED_MEMORY),
)

_TO_SURVIVE_A_LONG_JOB = (
    Edit(
        "byteps/server/server.h",
        "std::unordered_map<uint64_t, UpdateBuf>",
        "LockedMap<uint64_t, UpdateBuf>",
        "The server adds a new key to this map while its summing threads read it.",
    ),
    _after(
        "byteps/server/server.h",
        "#include <set>",
        '#include "locked_map.h"',
        "The server's map of keys needs a lock.",
    ),
    Edit(
        f"{_CORE}/global.cc",
        "auto str = std::to_string(key).c_str();",
        "auto text = std::to_string(key); auto str = text.c_str();",
        "A key's server is chosen by hashing a destroyed string, so workers could disagree.",
        count=3,
    ),
    _after(_VAN, "recv_buffers_.Push(*buf_ctx);", "delete buf_ctx;", _LEAK),
    _after(
        _VAN,
        "recv_bytes += meta_len;",
        "zmq_msg_close(notification.meta_zmsg); delete notification.meta_zmsg;",
        _LEAK,
    ),
    Edit(
        f"{_PS}/customer.cc",
        "tracker_.push_back(std::make_pair(num, 0));\n  return tracker_.size() - 1;",
        # The worker keeps a sum within this many requests, and runs one sum at a time.
        "static uint16_t next = 0;\n  tracker_.resize(1 << 16);\n"
        "  tracker_[next] = std::make_pair(num, 0);\n  return next++;",
        "ps-lite keeps a record of every request for ever.",
    ),
    Edit(
        _VAN,
        "int linger = 0;",
        "int linger = 10000;",
        "The scheduler can exit with its last messages unsent, which hangs the others' shutdown.",
    ),
    _after(
        _VAN,
        "zmq_socket(context_, ZMQ_ROUTER);",
        _LIFT_ZMQ_LIMITS.replace("SOCKET", "receiver_"),
        _ZMQ_LIMITS,
    ),
    _after(
        _VAN,
        "zmq_socket(context_, ZMQ_DEALER);",
        _LIFT_ZMQ_LIMITS.replace("SOCKET", "sender"),
        _ZMQ_LIMITS,
    ),
)

_TO_KEEP_TO_ITSELF = (
    Edit(_VAN, 'LOG(INFO) << "Start ZMQ recv thread";', "", _NOISE),
    Edit(f"{_PS}/postoffice.cc", 'LOG(INFO) << "Creating Van: " << van_type;', "", _NOISE),
    Edit(
        f"{_PS}/van.cc",
        'find("PORT")',
        'find("DMLC_PORT")',
        "ps-lite listens on $PORT, which is often set for some other program.",
    ),
)

_HOST_SOURCES = (
    "host_only.h",
    "locked_map.h",
    "push_pull_op.cc",
    "worker.cc",
    "worker.h",
    "send_window.h",
    "zmq_waiter.h",
)

BYTEPS = Recipe(
    engine="byteps",
    version=_VERSION,
    sha256="9d6a3c5be4c4b5a172739744bb32725c433f9a9f63794e1885e7376ff4eea99f",
    distribution="byteps-host",
    edits=(
        *_TO_COMPILE,
        *_TO_WAIT_WITHOUT_SPINNING,
        *_TO_ANSWER_SOONER,
        *_TO_LEAVE_NO_FILES,
        *_TO_SURVIVE_A_LONG_JOB,
        *_TO_KEEP_TO_ITSELF,
    ),
    files={
        "CMakeLists.txt": NATIVE / "byteps.cmake",
        "setup.py": NATIVE / "byteps_setup.py",
        "byteps_host/__init__.py": NATIVE / "byteps_init.py",
        "byteps_host/__main__.py": NATIVE / "byteps_main.py",
        **{f"host/{name}": NATIVE / name for name in _HOST_SOURCES},
    },
    environment={"BYTEPS_HOST_VERSION": f"{_VERSION}+{{label}}"},
    commands=(
        ("cmake", "-S", ".", "-B", "objects", "-DPYTHON={python}"),
        ("cmake", "--build", "objects", "--parallel", "{jobs}"),
        ("{python}", "setup.py", "--quiet", "bdist_wheel"),
    ),
)
