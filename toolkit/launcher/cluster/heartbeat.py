"""While a job runs in a joined world: tell the other launchers how our rank is, and learn how theirs are."""

import os
import signal
import threading
import time

from toolkit.launcher.cluster.rendezvous import Rendezvous, RendezvousLost

_SECONDS_BETWEEN_POLLS = 0.5
# A machine that loses power closes no connection, so only its silence shows.
_SILENCE_SECONDS = 120


class Heartbeat:
    """Polls in a thread of its own, since a call to a vanished machine may never return."""

    def __init__(self, rendezvous: Rendezvous, topic: str) -> None:
        self._rendezvous, self._topic, self.info = rendezvous, topic, rendezvous.info
        self.own_sign_of_life = self.last_sign_of_life = self._last_poll = time.monotonic()
        self._trouble: str | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True)
        self._thread.start()

    def trouble(self) -> str | None:
        """Why the job cannot go on, if the cause lies with another launcher."""
        return str(RendezvousLost()) if time.monotonic() - self._last_poll > _SILENCE_SECONDS else self._trouble

    def stop(self) -> None:
        self._done.set()
        self._thread.join(5)
        if self._thread.is_alive():
            raise RendezvousLost

    def _watch(self, parent: int) -> None:
        rendezvous, topic, info = self._rendezvous, self._topic, self.info
        neighbour = (info.rank + 1) % info.size
        life, beats, reported, last_beat = 0, 0, 0.0, time.monotonic()
        while not self._done.wait(_SECONDS_BETWEEN_POLLS) and not self._trouble:
            if info.watches_parent and os.getppid() != parent:
                os.kill(os.getpid(), signal.SIGKILL)
            alive, reported = self.own_sign_of_life > reported, self.own_sign_of_life
            try:
                rendezvous.add(f"{topic}/beats/{info.rank}", 1)
                new_life = rendezvous.add(f"{topic}/life", int(alive))
                new_beats = rendezvous.add(f"{topic}/beats/{neighbour}", 0)
                self._last_poll = time.monotonic()
                if new_life != life:
                    life, self.last_sign_of_life = new_life, self._last_poll
                if new_beats != beats or rendezvous.peek(f"{topic}/outcome/{neighbour}"):
                    beats, last_beat = new_beats, self._last_poll
                silent = self._last_poll - last_beat > _SILENCE_SECONDS
                self._trouble = f"Rank {neighbour}'s launcher is gone." if silent else rendezvous.peek(f"{topic}/ended")
            except RendezvousLost as error:
                self._trouble = str(error)
