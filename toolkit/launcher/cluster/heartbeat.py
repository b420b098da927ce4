"""While a job runs in a joined world: tell the other launchers how our rank is, and learn how theirs are."""

import os
import signal
import threading
import time

from toolkit.launcher.cluster.rendezvous import Rendezvous, RendezvousLost
from toolkit.record.silence import Silence

_SECONDS_BETWEEN_POLLS = 0.5
# A machine that loses power closes no connection, so only its silence shows.
_SILENCE_SECONDS = 120


class Heartbeat:
    """Polls in a thread of its own, since a call to a vanished machine may never return."""

    def __init__(self, rendezvous: Rendezvous, topic: str) -> None:
        self._rendezvous, self._topic, self.info = rendezvous, topic, rendezvous.info
        self.own_sign_of_life = self.last_sign_of_life = self._last_poll = time.monotonic()
        self._trouble: str | None = None
        self._store_silence = Silence()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True)
        self._thread.start()

    def trouble(self) -> str | None:
        """Why the job cannot go on, if the cause lies with another launcher."""
        is_cut_off = self._store_silence.seconds(self._last_poll) > _SILENCE_SECONDS
        return str(RendezvousLost()) if is_cut_off else self._trouble

    def stop(self) -> None:
        self._done.set()
        self._thread.join(5)
        if self._thread.is_alive():
            raise RendezvousLost

    def _watch(self, parent: int) -> None:
        rendezvous, topic, info = self._rendezvous, self._topic, self.info
        neighbour = (info.rank + 1) % info.size
        life, reported, silence = 0, 0.0, Silence()
        while not self._done.wait(_SECONDS_BETWEEN_POLLS) and not self._trouble:
            if info.watches_parent and os.getppid() != parent:
                os.kill(os.getpid(), signal.SIGKILL)
            alive, reported = self.own_sign_of_life > reported, self.own_sign_of_life
            try:
                rendezvous.add(f"{topic}/beats/{info.rank}", 1)
                new_life = rendezvous.add(f"{topic}/life", int(alive))
                beats = rendezvous.add(f"{topic}/beats/{neighbour}", 0)
                self._last_poll = time.monotonic()
                if new_life != life:
                    life, self.last_sign_of_life = new_life, self._last_poll
                has_ended = rendezvous.peek(f"{topic}/outcome/{neighbour}")
                silent = silence.seconds(beats) > _SILENCE_SECONDS and not has_ended
                self._trouble = f"Rank {neighbour}'s launcher is gone." if silent else rendezvous.peek(f"{topic}/ended")
            except RendezvousLost as error:
                self._trouble = str(error)
