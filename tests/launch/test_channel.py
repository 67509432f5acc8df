import concurrent.futures
import contextlib
import hashlib
import json
import socket

import pytest

from neurst_like.launch.channel import Channel, wait_for_any
from neurst_like.launch.listener import PROTOCOL, Listener, WrongKey, connect


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield Channel(ours), Channel(theirs)


@pytest.fixture
def thread():
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        yield executor


def test_payloads_larger_than_the_sockets_buffer_arrive_whole_and_in_order(ends, thread):
    sender, receiver = ends
    sent = [
        {"event": "chunk", "name": "a\nb", "payload": bytes(range(256)) * 20_000},
        {"event": "chunk", "payload": b""},
        {"event": "commit", "removed": ["é"]},
    ]
    for message in sent:
        sender.send(**message)
    drained = thread.submit(sender.drain)
    assert [receiver.wait(60) for _ in sent] == sent
    drained.result()


def test_the_last_messages_of_an_end_that_has_gone_are_still_read(ends):
    gone, other = ends
    gone.send("failed")
    gone.close()
    other.send("stop")
    with pytest.raises(ConnectionError):
        other.drain()
    assert other.wait() == {"event": "failed"}
    with pytest.raises(ConnectionError):
        other.wait()


@pytest.mark.parametrize("noise", [b"GET /\n", b"[]\n", b"{}\n", b"x" * 101])
def test_what_is_not_a_message_closes_the_channel(ends, noise):
    stranger, channel = ends
    channel.max_bytes = 100
    stranger.socket.sendall(noise)
    assert (channel.receive(), channel.closed) == ([], True)


def test_only_a_caller_with_the_key_is_heard(thread):
    heard, turned_away = [], []

    def call(key, job="the job"):
        with contextlib.closing(connect(*listener.address, key, 60, job)) as channel:
            channel.send("hello", key=key)
            return channel.wait(60)

    def admit(channel, hello):
        heard.append(hello)
        channel.send("welcome")
        return False

    def answer(called):
        while not called.done():
            wait_for_any(listener.sockets())
            listener.poll()
        return called.result()

    server = socket.create_server(("127.0.0.1", 0))
    listener = Listener(server, "the key", admit, "the job", turned_away.append)
    with contextlib.closing(listener), socket.create_connection(listener.address):  # It is silent.
        with pytest.raises(OSError, match="another job or program has the port"):
            answer(thread.submit(call, "the key", "another job"))
        with pytest.raises(WrongKey):
            answer(thread.submit(call, "another key"))
        assert answer(thread.submit(call, "the key")) == {"event": "welcome"}
    assert heard == [{"event": "hello", "key": "the key"}]
    assert turned_away == ["127.0.0.1"]


def test_a_listener_without_the_key_is_not_trusted(thread):
    with socket.create_server(("127.0.0.1", 0)) as server:
        called = thread.submit(connect, *server.getsockname(), "the key", 60)
        with server.accept()[0] as caller:
            job = hashlib.sha256(b"").hexdigest()
            for message in ({"protocol": PROTOCOL, "job": job, "challenge": "1"}, {"proof": "0"}):
                caller.sendall(json.dumps({"event": "any", **message}).encode() + b"\n")
            with pytest.raises(OSError, match="another job or program has the port"):
                called.result()
