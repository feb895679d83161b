"""A TCPStore in memory, with its server's and its connections' faults."""

from nccl_teardown._base.clock import Latch


class Server:
    def __init__(self, scheduler):
        self.scheduler, self.keys, self.requests = scheduler, {}, 0
        self.host = None  # The link of the rank that runs it. Otherwise a launcher's agent does.
        self.alive, self.frozen_until, self.is_torchruns = True, 0.0, False
        self.links, self.waiters, self.connections = [], {}, 0

    def write(self, key, value):
        self.keys[key] = value
        self.wake(key)

    def wake(self, key):
        self.waiters.pop(key, Latch()).set(None)

    def kill(self):
        self.alive = False
        for link in self.links:
            link.cut()


class Link:
    """One rank's way to the server. It plays the WorldStore."""

    can_wait, is_remote, prefix, path, job_name = True, True, "/", None, "job"

    @property
    def is_launchers(self):
        return self.server.is_torchruns

    def __init__(self, server, clock):
        self.server, self.clock, self.down_until, self.broken = server, clock, 0.0, Latch()
        self.latency, self._connection = 2e-4, None
        server.links.append(self)

    def to_dict(self):
        return None

    def cut(self, seconds=0.0):
        """Breaks every open connection, and refuses new ones for a while."""
        self.down_until = self.server.scheduler.now + seconds
        broken, self.broken = self.broken, Latch()
        broken.set(None)

    def connect(self):
        self.clock.sleep(0.001)
        if not self.server.alive or self.down_until > self.server.scheduler.now:
            raise ConnectionRefusedError
        self.server.connections += 1
        return Connection(self)

    def is_hosted_here(self):
        return self.server.host is self

    def server_started_by_torch(self):
        return None

    def keys(self, prefix=None):
        if self._connection is None or self._connection.broken.is_set:
            self._connection = self.connect()
        return self._connection

    keys_as_given_to_init = keys

    def let_torch_connect_first(self, unless):
        return []

    def close(self):
        pass


class Connection:
    def __init__(self, link):
        self._server, self._clock, self._broken = link.server, link.clock, link.broken
        self._keys, self._link, self.broken = link.server.keys, link, link.broken

    def _travel(self):
        """A connection can break before the server acts on a request, or after."""
        delay = max(self._server.frozen_until - self._server.scheduler.now, 0) + self._link.latency
        if self._clock.after(delay).wait(self._broken):
            raise RuntimeError("Connection reset by peer")

    def _request(self, act):
        self._travel()
        self._server.requests += 1
        answer = act()
        self._travel()
        return answer

    def add(self, key, amount):
        def act():
            self._server.write(key, b"%d" % (int(self._keys.get(key, 0)) + amount))
            return int(self._keys[key])

        return self._request(act)

    def compare_set(self, key, expected, value):
        def act():
            if self._keys.get(key, b"") == expected.encode():
                self._server.write(key, value.encode())
            elif key not in self._keys:
                self._server.wake(key)  # As torch's server does.
            return self._keys.get(key, expected.encode())

        return self._request(act)

    def set(self, key, value):
        self._request(lambda: self._server.write(key, value.encode()))

    def append(self, key, text):
        self._request(lambda: self._server.write(key, self._keys.get(key, b"") + text.encode()))

    def check(self, keys):
        return self._request(lambda: all(key in self._keys for key in keys))

    def delete_key(self, key):
        return self._request(lambda: self._keys.pop(key, None) is not None)

    def _await(self, key):
        if key not in self._keys:
            written = self._server.waiters.setdefault(key, Latch())
            self._clock.never().wait(written, self._broken)

    def wait_for(self, key, seconds):
        def act():
            written = self._server.waiters.setdefault(key, Latch())
            return key in self._keys or self._clock.after(seconds).wait(written, self._broken)

        return self._request(act)

    def get(self, key):
        def act():
            while key not in self._keys and not self._broken.is_set:
                self._await(key)
            return self._keys.get(key)

        return self._request(act)
