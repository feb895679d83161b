"""Does to a job what a scheduler or a network would, once every rank has given its cue."""

import contextlib
import os
import signal
import socket
import threading
import time

import torch.distributed as dist

SUSPENSION = 6  # Seconds: more than the generator's short teardown_timeout.


class StoreProxy:
    """A store that outlives the ranks, as a launcher's does, behind a relay on loopback."""

    def __init__(self):
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._sockets, self._forgotten = [], set()
        self.accepted, self._is_frozen, self._is_full = 0, False, False
        self._port = self._listen(0)
        self.variables = {
            "MASTER_PORT": str(self._port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RESTART_COUNT": "0",
        }

    def close(self):
        while self._sockets:
            with contextlib.suppress(OSError), self._sockets.pop(0) as one:
                one.shutdown(socket.SHUT_RDWR)

    def restart(self, seconds):
        self.close()
        time.sleep(seconds)
        self._listen(self._port)

    def drop_in_silence(self):
        """What is sent on today's connections never arrives. New ones work."""
        self._forgotten.update(self._sockets)

    def freeze(self):
        """Nothing arrives any more, on any connection."""
        self._is_frozen = True

    def fill(self, is_full=True):
        """As a server with no descriptor left, it accepts new connections and closes them."""
        self._is_full = is_full

    def _listen(self, port):
        self._sockets.append(server := socket.create_server(("127.0.0.1", port)))
        threading.Thread(target=self._accept, args=[server], daemon=True).start()
        return server.getsockname()[1]

    def _accept(self, server):
        with contextlib.suppress(OSError):
            while True:
                client, self.accepted = server.accept()[0], self.accepted + 1
                if self._is_full:
                    client.close()
                    continue
                ends = client, socket.create_connection(("127.0.0.1", self._store.port))
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=pair, daemon=True).start()

    def _relay(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if not (self._is_frozen or source in self._forgotten):
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


class Director:
    """For one run of one job. `variables` go into its ranks' environment."""

    def __init__(self, event):
        self._event = event
        needs_proxy = event in ("store blinks", "connections dropped")
        self._proxy = StoreProxy() if needs_proxy else None
        self.variables = self._proxy.variables if needs_proxy else {}

    def follow(self, job):
        """Call again and again while the job runs."""
        cues = (job.folder / f"cue-{rank.index}" for rank in job)
        if self._event and all(cue.exists() for cue in cues):
            self._act(self._event, [rank.pid for rank in job if rank.code is None])
            self._event = None
            (job.folder / "acted").touch()

    def _act(self, event, pids):
        def signal_all(number):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

        if event == "sigterm":
            signal_all(signal.SIGTERM)
        elif event == "suspend":
            time.sleep(0.7)
            signal_all(signal.SIGSTOP)
            time.sleep(SUSPENSION)
            signal_all(signal.SIGCONT)
        elif event == "store blinks":
            self._proxy.restart(0.5)
        else:
            self._proxy.drop_in_silence()

    def close(self):
        if self._proxy:
            self._proxy.close()
